"""The stored form of a commit.

An authority's legal copy repeats most of the submission, so its commit is a delta: the byte 0, the version of
the commit that has the submission as 4 big-endian bytes, and a frame with that commit as its base.
"""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

from adapters.compression.codec import FAST_LEVEL, compress_value, decompress_value
from domain.workflow.events import Commit, JobTerminal, SubmissionPrepared, get_event_type

_DELTA_MARKER = b"\0"
_DELTA_HEADER = Struct(">cI")
_SUBMISSION_TYPE = get_event_type(SubmissionPrepared).encode()


class BaseCommit(NamedTuple):
    """A commit that is known to be stored. With any other, a delta could not be read."""

    version: int
    events: bytes


def has_legal_copy(commit: Commit) -> bool:
    return any(isinstance(event, JobTerminal) and event.legal_copy for event in commit)


def find_base_commit(stream: Sequence[bytes], first_version: int = 1) -> BaseCommit | None:
    """Return the last of the JSON commits in `stream` that has a submission."""
    for index in reversed(range(len(stream))):
        if _SUBMISSION_TYPE in stream[index]:
            return BaseCommit(first_version + index, stream[index])
    return None


def compress_commit(events: bytes, base: BaseCommit | None, level: int = FAST_LEVEL) -> bytes:
    if base is None:
        return compress_value(events, level=level)
    return _DELTA_HEADER.pack(_DELTA_MARKER, base.version) + compress_value(events, base.events, level)


def decompress_commit(stored: bytes, earlier_commits: Sequence[bytes]) -> bytes:
    """Return the JSON of a commit, given that of the commits before it. Raise ValueError if it is damaged."""
    if not stored.startswith(_DELTA_MARKER):
        return decompress_value(stored)
    base_version = int.from_bytes(stored[1 : _DELTA_HEADER.size])
    if not 1 <= base_version <= len(earlier_commits):
        raise ValueError(f"Commit {len(earlier_commits) + 1} has the invalid base version {base_version}.")
    return decompress_value(stored[_DELTA_HEADER.size :], earlier_commits[base_version - 1])
