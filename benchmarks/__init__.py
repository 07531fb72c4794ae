"""Performance benchmarks."""

import atexit
import os
from tempfile import TemporaryDirectory

# Servers and agents inherit this, so none writes a checkpoint in the user's home directory.
_STATE_HOME = TemporaryDirectory(prefix="fiscalflow-state-")
os.environ["XDG_STATE_HOME"] = _STATE_HOME.name
atexit.register(_STATE_HOME.cleanup)
