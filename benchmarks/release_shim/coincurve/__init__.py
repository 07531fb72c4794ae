"""What release 0.1.0 uses of coincurve, which has no build for this Python. Both wrap libsecp256k1."""

from hashlib import sha256
from typing import Self

from btclib_secp256k1 import dsa

from . import utils as utils


class PrivateKey:
    def __init__(self, secret: int) -> None:
        self._secret = secret

    @classmethod
    def from_int(cls, secret: int) -> Self:
        return cls(secret)

    @classmethod
    def from_hex(cls, secret: str) -> Self:
        return cls(int(secret, 16))

    def sign(self, message: bytes) -> bytes:
        return dsa.sign(sha256(message).digest(), self._secret, verify=False)


class PublicKey:
    def __init__(self, point: bytes) -> None:
        self._point = point

    def verify(self, signature: bytes, message: bytes) -> bool:
        return dsa.verify(sha256(message).digest(), self._point, signature)
