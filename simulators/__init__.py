"""Simulators of the tax authorities, the cash register and Azure services."""
