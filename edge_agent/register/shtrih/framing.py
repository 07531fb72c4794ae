"""Link-layer framing: STX, length, body and checksum, plus three control bytes. Nothing is escaped."""

from enum import Enum, auto
from functools import reduce
from operator import xor

STX, ENQ, ACK, NAK = b"\x02", b"\x05", b"\x06", b"\x15"


class LinkSignal(Enum):
    ACK = auto()
    NAK = auto()
    NOISE = auto()


_SIGNALS = {ACK[0]: LinkSignal.ACK, NAK[0]: LinkSignal.NAK}


def encode_frame(body: bytes) -> bytes:
    length_prefixed = bytes([len(body)]) + body
    return STX + length_prefixed + bytes([reduce(xor, length_prefixed)])


def parse_token(received: bytes) -> tuple[LinkSignal | bytes | None, bytes]:
    """Return the first signal or frame body (None if incomplete), and the remaining bytes."""
    # Some registers put stray FFh bytes before a control byte.
    received = received.lstrip(b"\xff")
    if not received:
        return None, received
    if not received.startswith(STX):
        return _SIGNALS.get(received[0], LinkSignal.NOISE), received[1:]
    if len(received) < 2 or len(received) < (end := received[1] + 3):
        return None, received
    is_intact = received[1] and not reduce(xor, received[1:end])
    return received[2 : end - 1] if is_intact else LinkSignal.NOISE, received[end:]
