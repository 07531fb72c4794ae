"""Sandbox tenants and the demo."""
