"""Reads a tar.gz file, and writes one as gzip members that processes can compress in parallel."""

import gzip
import io
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO

from isal import igzip

MAX_FILE_BYTES = 1 << 29

_READ_BUFFER_BYTES = 1 << 18
_NAME_BYTES = 100
_HEADER_TAIL = bytes(100) + tarfile.POSIX_MAGIC + bytes(247)
_CONSTANT_CHECKSUM = sum(b" " * 8 + tarfile.POSIX_MAGIC)


def compress_files(files: Iterable[tuple[str, bytes]], mtime: int, *, is_last: bool = False) -> bytes:
    """Return a gzip member with the tar blocks of `files`, each a name and its content."""
    blocks: list[bytes] = []
    for name, content in files:
        blocks += (encode_header(name, len(content), mtime), content, _build_padding(content))
    if is_last:
        blocks.append(bytes(2 * tarfile.BLOCKSIZE))
    # ISA-L takes a fifth of the time of zlib's fastest level, and its output is smaller.
    return igzip.compress(b"".join(blocks), compresslevel=1, mtime=0)


def encode_header(name: str, size: int, mtime: int) -> bytes:
    """Return the bytes of `TarInfo.tobuf`, which would take 15% of an export's time."""
    header = _encode_block(name.encode("ascii", "replace"), 0o644, size, mtime, tarfile.REGTYPE)
    if name.isascii() and len(name) <= _NAME_BYTES:
        return header
    record = f" path={name}\n".encode()
    # The length of a pax record includes its own digits.
    digit_count = len(str(len(record) + len(str(len(record)))))
    record = b"%d%b" % (len(record) + digit_count, record)
    pax_header = _encode_block(b"././@PaxHeader", 0, len(record), 0, tarfile.XHDTYPE)
    return pax_header + record + _build_padding(record) + header


def iter_files(file: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of the tar.gz `file`."""
    with (
        io.BufferedReader(gzip.GzipFile(fileobj=file, mode="rb"), _READ_BUFFER_BYTES) as stream,
        tarfile.TarFile(fileobj=stream, stream=True) as tar,  # `stream` disables the member cache.
    ):
        while member := tar.next():
            if member.type != tarfile.REGTYPE or member.issparse() or not 0 <= member.size <= MAX_FILE_BYTES:
                raise tarfile.ReadError(
                    f"{member.name} is not a regular file of at most {MAX_FILE_BYTES} bytes"
                )
            # `tar.extractfile` makes verification 14% slower.
            yield member.name, stream.read(member.size)
            stream.read(-member.size % tarfile.BLOCKSIZE)
        while stream.read(1 << 16):  # gzip verifies its CRC only at the end of a member.
            pass


def _encode_block(name: bytes, mode: int, size: int, mtime: int, type_flag: bytes) -> bytes:
    name = name[:_NAME_BYTES]
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, 0, 0, size, mtime)
    checksum = sum(name + numbers + type_flag) + _CONSTANT_CHECKSUM
    return b"%b%b%06o\0 %b%b" % (name.ljust(_NAME_BYTES, b"\0"), numbers, checksum, type_flag, _HEADER_TAIL)


def _build_padding(content: bytes) -> bytes:
    return bytes(-len(content) % tarfile.BLOCKSIZE)
