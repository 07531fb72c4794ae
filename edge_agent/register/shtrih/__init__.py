"""The driver for Shtrih-M and POS Center cash registers."""
