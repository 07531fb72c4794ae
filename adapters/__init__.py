"""Adapters for storage, messaging, HTTP and the tax authorities."""
