"""Demo scenarios, which call the HTTP API as a user's program would."""
