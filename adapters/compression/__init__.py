"""The encoding of stored JSON, which both stores share."""
