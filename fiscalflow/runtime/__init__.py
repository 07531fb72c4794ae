"""Builds and runs the application on one host, on Azure Functions or as an edge agent."""
