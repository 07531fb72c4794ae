"""Reads and edits the compressed values in a host's database."""

import sqlite3
from base64 import b64encode
from collections import defaultdict
from contextlib import closing
from random import Random
from zlib import crc32

from adapters.compression.codec import compress_value, decompress_value
from adapters.compression.commits import decompress_commit


def replace_stored_text(stored, old, new):
    """Return `stored` with `old` replaced in its JSON. A delta is returned unchanged."""
    value = decompress_value(stored)
    return compress_value(value.replace(old.encode(), new.encode())) if old.encode() in value else stored


def make_random_text(compressed_bytes, seed=0):
    """Return text that takes at least `compressed_bytes` when it is stored."""
    return b64encode(Random(seed).randbytes(compressed_bytes)).decode()


def add_sql_functions(connection):
    connection.create_function("crc32", 1, crc32)
    connection.create_function("replace_text", 3, replace_stored_text)


def read_decompressed_values(path):
    """Return the JSON of every compressed value, in which a search of the file would find no text."""
    streams = defaultdict(list)
    with closing(sqlite3.connect(path)) as connection:
        for id, stored in connection.execute("SELECT document, events FROM commits ORDER BY version"):
            streams[id].append(decompress_commit(stored, streams[id]))
        rows = connection.execute(
            "SELECT link FROM links UNION ALL SELECT summary FROM projections"
            " UNION ALL SELECT Command FROM intake WHERE Command NOT NULL"
        ).fetchall()
    return b"".join([*map(b"".join, streams.values()), *(decompress_value(stored) for (stored,) in rows)])
