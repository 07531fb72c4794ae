"""The edge agent, which buffers a shop's sales, has them signed and uploads them to the cloud."""
