"""The simulator's link layer. It consumes and produces bytes, and performs no I/O."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from msgspec import structs

from simulators.aliases import accept_keyword_alias
from simulators.register import firmware
from simulators.register.faults import Fault, RegisterFaultKind
from simulators.register.machine import Deliver, Machine, Model
from simulators.register.memory import DriveDocument

_STX, _ENQ, _ACK, _NAK = b"\x02", b"\x05", b"\x06", b"\x15"
_INTER_BYTE_TIMEOUT_S = 0.05


def _get_local_time() -> datetime:
    return datetime.now().astimezone()


class RegisterSimulator:
    """A simulated Shtrih register, `simulators.register.RegisterSimulator`. Its fiscal signs are void.

    - Connect with `serve_tcp`, `serve_pty` or `MemoryPort`, and append a `Fault` to `faults`.
    - `documents` and `receipts` are its ledger, which `directory` keeps across a process kill.
    - `deliver` receives each document in order, at least once, and returns whether the OFD acknowledged it.
      Without `deliver`, every document is acknowledged while `machine.ofd_online` is true.
    - `machine` has `advance(seconds)`, `skew_clock(seconds)`, `run_out_of_paper()` and `load_paper()`.
      The register is also out of paper while `directory` contains a file named `no-paper`.
    - `power_cut()` and `plugged_in` control the power and the cable, and `Model` sets the firmware.
    """

    @accept_keyword_alias
    def __init__(
        self,
        model: Model | None = None,
        *,
        directory: Path | None = None,
        now: Callable[[], datetime] = _get_local_time,
        deliver: Deliver | None = None,
    ) -> None:
        self.machine = Machine(model or Model(), now, directory, deliver)
        self.plugged_in = True
        self.faults: list[Fault] = []
        # Execution count by command code, including commands that returned an error.
        self.executed: Counter[int] = Counter()
        self._incoming = b""
        self._last_byte_at = 0.0
        self._line_down_until = 0.0
        self._response = b""
        self._response_due_at: float | None = None
        self._should_ignore_ack = False

    @property
    def documents(self) -> list[DriveDocument]:
        """Every document that the drive has signed, oldest first."""
        return self.machine.memory.documents

    @property
    def receipts(self) -> list[DriveDocument]:
        """The receipts and the corrections."""
        return [document for document in self.documents if document.operation]

    def power_cut(self, *, keeps_receipt: bool = False) -> None:
        self._incoming = self._response = b""
        self._response_due_at = None
        self.machine.report_tags = None
        if not keeps_receipt:
            self.machine.receipt = None

    def receive(self, data: bytes) -> bytes:
        """Process `data` and return the register's output. Pass b"" to collect a delayed response."""
        output = self._emit_due_response()
        if data:
            if self.machine.read_timer_s() - self._last_byte_at > _INTER_BYTE_TIMEOUT_S:
                self._incoming = b""
            self._last_byte_at = self.machine.read_timer_s()
            self._incoming += data
        while self._incoming and self._is_line_up():
            first_byte = self._incoming[:1]
            size = 3 + int.from_bytes(self._incoming[1:2], "big") if first_byte == _STX else 1
            if len(self._incoming) < size:
                return output
            message, self._incoming = self._incoming[:size], self._incoming[size:]
            output += (
                self._handle_frame(message) if first_byte == _STX else self._handle_control_byte(message)
            )
        self._incoming = b""
        return output

    def get_response_delay_s(self) -> float | None:
        return (
            None
            if self._response_due_at is None
            else max(0, self._response_due_at - self.machine.read_timer_s())
        )

    def _is_line_up(self) -> bool:
        return self.plugged_in and self.machine.read_timer_s() >= self._line_down_until

    def _emit_due_response(self) -> bytes:
        if self._response_due_at is None or self.machine.read_timer_s() < self._response_due_at - 0.001:
            return b""
        self._response_due_at = None
        return self._response if self._is_line_up() else b""

    def _handle_control_byte(self, byte: bytes) -> bytes:
        if byte == _ENQ:
            if not self._response:
                return _NAK
            return _ACK + (self._response if self._response_due_at is None else b"")
        if byte == _ACK and self._response_due_at is None:
            if not self._should_ignore_ack:
                self._response = b""
            self._should_ignore_ack = False
        return b""

    def _handle_frame(self, frame: bytes) -> bytes:
        body = frame[2:-1]
        if not body or _encode_frame(body) != frame:
            return _NAK
        if fault := self._consume_fault(firmware.parse_command_code(body)):
            return self._apply_fault(fault, body)
        # There are no sequence numbers: a frame that is sent twice is run twice.
        self._execute_request(body)
        return _ACK + self._response

    def _execute_request(self, body: bytes) -> None:
        self.machine.send_to_ofd()
        self.executed[firmware.parse_command_code(body)] += 1
        self._response = _encode_frame(firmware.execute_request(self.machine, body))
        self._response_due_at = None

    def _consume_fault(self, code: int) -> Fault | None:
        for index, fault in enumerate(self.faults):
            if fault.command in (None, code):
                if not fault.skip:
                    return self.faults.pop(index)
                self.faults[index] = structs.replace(fault, skip=fault.skip - 1)
        return None

    def _apply_fault(self, fault: Fault, body: bytes) -> bytes:
        fault_kind, ends_at = fault.kind, self.machine.read_timer_s() + fault.seconds
        if fault_kind not in _FAULTS_BEFORE_EXECUTION:
            self._execute_request(body)
        if fault_kind in (RegisterFaultKind.ERROR_BEFORE, RegisterFaultKind.ERROR_AFTER):
            self._response = _encode_frame(
                firmware.encode_response(firmware.parse_command_code(body), fault.error)
            )
        output = _build_faulty_output(fault_kind, self._response)
        if fault_kind is RegisterFaultKind.SLOW:
            self._response_due_at = ends_at
        elif fault.seconds:
            self._line_down_until = ends_at
        if fault_kind in (
            RegisterFaultKind.POWER_CUT_BEFORE,
            RegisterFaultKind.POWER_CUT_AFTER,
            RegisterFaultKind.POWER_CUT_UNSEEN,
        ):
            self.power_cut(keeps_receipt=fault.keeps_receipt)
        if fault_kind is RegisterFaultKind.PAPER_OUT:
            self.machine.run_out_of_paper(while_printing=True)
        self._should_ignore_ack = fault_kind is RegisterFaultKind.HOST_ACK_LOST
        return output


_FAULTS_BEFORE_EXECUTION = (
    RegisterFaultKind.REQUEST_LOST,
    RegisterFaultKind.REQUEST_DAMAGED,
    RegisterFaultKind.POWER_CUT_BEFORE,
    RegisterFaultKind.ERROR_BEFORE,
)


def _build_faulty_output(fault_kind: RegisterFaultKind, response: bytes) -> bytes:
    match fault_kind:
        case RegisterFaultKind.REQUEST_LOST | RegisterFaultKind.REPLY_LOST:
            return b""
        case RegisterFaultKind.REQUEST_DAMAGED:
            return _NAK
        case (
            RegisterFaultKind.POWER_CUT_BEFORE
            | RegisterFaultKind.POWER_CUT_AFTER
            | RegisterFaultKind.ANSWER_LOST
            | RegisterFaultKind.SLOW
        ):
            return _ACK
        case RegisterFaultKind.ACK_LOST:
            return response
        case RegisterFaultKind.STRAY_BYTE:
            return b"\xff" + _ACK + response
        case RegisterFaultKind.ANSWER_CUT_SHORT:
            return _ACK + response[:-2]
        case RegisterFaultKind.ANSWER_DAMAGED:
            return _ACK + response[:-2] + bytes([response[-2] ^ 0x10]) + response[-1:]
        case _:
            return _ACK + response


def _encode_frame(body: bytes) -> bytes:
    checksum = len(body)
    for byte in body:
        checksum ^= byte
    return _STX + bytes([len(body), *body, checksum])
