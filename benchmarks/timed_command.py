"""Runs `fiscalflow`, and first prints the CPU seconds of its main imports to standard error.

They take longer than a job on a small store, so their variance would hide the job's cost.
"""

import sys
import time
from importlib import import_module

from fiscalflow.cli import app

if __name__ == "__main__":
    import_module("fiscalflow.cli.common.store_factory")
    print(time.process_time(), file=sys.stderr, flush=True)
    app(prog_name="fiscalflow")
