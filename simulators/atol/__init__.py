"""Simulator of ATOL Online v5, a cloud cash register."""
