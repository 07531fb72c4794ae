"""Read-only queries over projections and records."""
