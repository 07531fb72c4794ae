"""The edge agent's background workers."""
