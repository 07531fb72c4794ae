"""The authority environments that a document can be sent to."""

from typing import Literal

Environment = Literal["SANDBOX", "SIMULATION", "PRODUCTION"]
