"""HTTP helpers and schemas shared by the API, the console and the edge agent."""
