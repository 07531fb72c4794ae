"""A simulator of the Azure Functions host, which is not available offline."""
