"""Compresses JSON to a Zstandard frame, with a dictionary that is part of the stored format.

A stored value that is not a frame is the JSON itself, as in format 1. `zstd -d -D 1.zdict` reads a frame.
"""

from compression import zstd
from functools import cache
from hashlib import sha256
from importlib.resources import files

MAX_DECOMPRESSED_BYTES = 64 * 1024 * 1024
"""A larger value is stored uncompressed, so every stored value can be read."""

FAST_LEVEL = 3
DENSE_LEVEL = 9
"""It saves 9% more, for five times the CPU. That pays where a write is billed by its size."""

_DICTIONARY_SHA256 = "4d1d204f4818784c32f116578e688e73e2691d974e9cceefe7b42b6d5bc7981d"
_MAX_SHORT_BASE_BYTES = 64 * 1024
"""In a longer base, the usual search misses most matches."""
_FRAME_MAGIC = b"\x28\xb5\x2f\xfd"


def _load_dictionary() -> zstd.ZstdDict:
    file = files("adapters.compression").joinpath("dictionaries/1.zdict")
    if sha256(content := file.read_bytes()).hexdigest() != _DICTIONARY_SHA256:
        # No other installation could read the values that this one would write.
        raise ImportError(f"{file} does not have the expected SHA-256. Reinstall fiscalflow.")
    return zstd.ZstdDict(content)


_DICTIONARY = _load_dictionary()


def compress_value(value: bytes, base: bytes | None = None, level: int = FAST_LEVEL) -> bytes:
    """Return the stored form of `value`. What it shares with `base` is omitted, so reading needs `base`."""
    if len(value) > MAX_DECOMPRESSED_BYTES:
        return value
    if base is None:
        return _get_compressor(level).compress(value, zstd.ZstdCompressor.FLUSH_FRAME)
    # A prefix is indexed on each call. Level 1 halves that cost, for 2% more bytes.
    options = _build_options(1 if level == FAST_LEVEL else level)
    options[zstd.CompressionParameter.enable_long_distance_matching] = len(base) > _MAX_SHORT_BASE_BYTES
    return zstd.compress(value, options=options, zstd_dict=_build_prefix(base))


def decompress_value(stored: bytes, base: bytes | None = None) -> bytes:
    """Invert `compress_value`. Raise ValueError if `stored` is a damaged frame, or `base` is wrong."""
    if not stored.startswith(_FRAME_MAGIC):
        return stored
    decompressor = zstd.ZstdDecompressor(_DICTIONARY if base is None else _build_prefix(base))
    try:
        value = decompressor.decompress(stored, MAX_DECOMPRESSED_BYTES)
    except zstd.ZstdError as error:
        raise ValueError(f"A stored value is damaged: {error}") from None
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError(f"A stored value is not one frame of at most {MAX_DECOMPRESSED_BYTES} bytes.")
    return value


@cache
def _get_compressor(level: int) -> zstd.ZstdCompressor:
    """Threads can share the result, which holds a lock during each call."""
    return zstd.ZstdCompressor(options=_build_options(level), zstd_dict=_DICTIONARY.as_digested_dict)


def _build_options(level: int) -> dict[int, int]:
    return {zstd.CompressionParameter.compression_level: level, zstd.CompressionParameter.checksum_flag: True}


def _build_prefix(base: bytes) -> tuple[zstd.ZstdDict, int]:
    return zstd.ZstdDict(_DICTIONARY.dict_content + base, is_raw=True).as_prefix
