"""Prints a Saudi invoice as PDF/A-3b, from its legal XML."""
