"""Entry points of fiscalflow: the command line, runtimes, sandbox and telemetry."""
