"""Exchanges one request and response over a serial line that may drop or corrupt bytes.

Frames have no sequence number, and a missing ACK does not prove that a frame was lost. The register
responds to ENQ with NAK when idle, or with ACK when it has a response, which it then repeats. So
`LinkLayer` checks that the register is idle before sending, and after a failure polls instead of resending.
"""

from edge_agent.register.errors import Cause, RegisterError, ResponseLostError
from edge_agent.register.port import Port
from edge_agent.register.shtrih.framing import ACK, ENQ, NAK, LinkSignal, encode_frame, parse_token

# The longest frame takes just over a second at 2400 baud.
_FRAME_TIMEOUT_S = 1.5
_RESPONSE_TIMEOUT_S = 1.0
_DRAIN_TIMEOUT_S = 0.1
_MAX_ATTEMPTS = 5
_MAX_READS = 600


class LinkLayer:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._received = b""
        self._is_synchronized = False

    async def send_request(self, request: bytes, timeout_s: float) -> bytes:
        """Return the response body. After a RegisterError, `request` may or may not have run."""
        try:
            for _ in range(_MAX_ATTEMPTS):
                # A pending response belongs to an abandoned exchange.
                if await self._poll_response(_MAX_ATTEMPTS) is not None:
                    continue
                if (response := await self._send_frame(request, timeout_s)) is not None:
                    return response
        except OSError as error:
            raise ResponseLostError(
                f"Check the register's power, cable and port. The connection failed: {error}"
            ) from error
        raise RegisterError(Cause.LINK, "The line to the register is noisy. Check the cable and baud rate.")

    async def _send_frame(self, request: bytes, timeout_s: float) -> bytes | None:
        """Return the response, or None if the register reported a corrupt frame and then that it was idle."""
        token = await self._transmit(encode_frame(request), _FRAME_TIMEOUT_S)
        if isinstance(token, bytes):
            return token
        # A register that accepted the frame may ignore ENQ while busy, so poll for all of `timeout_s`.
        max_attempts = (
            _MAX_ATTEMPTS if token is None else max(_MAX_ATTEMPTS, int(timeout_s / _RESPONSE_TIMEOUT_S))
        )
        response = await self._poll_response(max_attempts)
        if response is None and token is not LinkSignal.NAK:
            raise ResponseLostError("The register's response was lost. It may have lost power.")
        return response

    async def _poll_response(self, max_attempts: int) -> bytes | None:
        for _ in range(max_attempts):
            if not self._is_synchronized:
                await self._drain_input()
            token = await self._transmit(ENQ, _RESPONSE_TIMEOUT_S)
            if token is LinkSignal.NAK:
                self._is_synchronized = True
                return None
            if isinstance(token, bytes):
                return token
        raise RegisterError(
            Cause.LINK, "The register does not respond. Check its power, cable and baud rate."
        )

    async def _transmit(self, data: bytes, timeout_s: float) -> LinkSignal | bytes | None:
        """Send `data`. Return the response body, a signal (ACK: still executing), or None on timeout."""
        self._is_synchronized = False
        token = await self._read_token(data, timeout_s)
        if token is LinkSignal.ACK:
            next_token = await self._read_token(b"", _RESPONSE_TIMEOUT_S)
            if next_token is None:
                return token
            token = next_token if isinstance(next_token, bytes) else LinkSignal.NOISE
            if token is LinkSignal.NOISE:
                await self._port.transfer(NAK, 0)
        if isinstance(token, bytes):
            extra_bytes = await self._port.transfer(ACK, 0)
            self._is_synchronized = not (extra_bytes or self._received)
        return token

    async def _read_token(self, data: bytes, timeout_s: float) -> LinkSignal | bytes | None:
        for _ in range(_MAX_READS):
            if not data:
                token, self._received = parse_token(self._received)
                if token is not None:
                    return token
            if not (chunk := await self._port.transfer(data, timeout_s)):
                return None
            self._received += chunk
            data = b""
        return LinkSignal.NOISE

    async def _drain_input(self) -> None:
        """Discard pending input, so that a late NAK or a partial frame is not read as a response."""
        self._received = b""
        for _ in range(_MAX_READS):
            if not await self._port.transfer(b"", _DRAIN_TIMEOUT_S):
                return
