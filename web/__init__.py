"""The HTTP entry points: the JSON API and the console."""
