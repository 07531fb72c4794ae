"""The driver for ATOL registers, through the HTTP server ATOL Web Requests."""
