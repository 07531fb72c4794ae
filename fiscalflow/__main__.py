"""Runs the command line as `python -m fiscalflow`."""

from fiscalflow.cli import app

app(prog_name="fiscalflow")
