"""The edge agent's SQLite buffer, and the queues and the invoice chain stored in it."""
