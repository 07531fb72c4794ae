"""The edge agent's HTTP API."""
