"""The fields of ATOL Web Requests' responses that the driver reads. Other fields are ignored."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field


class _Message(Struct, frozen=True, rename="camel"):
    pass


class QueueState(_Message, frozen=True):
    is_blocked: bool = False
    block_reason: str | None = None


class TaskError(_Message, frozen=True):
    code: int = 0
    description: str | None = None


class TaskResult(_Message, frozen=True):
    status: Literal["wait", "inProgress", "blocked", "ready", "error", "interrupted", "canceled"]
    error: TaskError | None = None
    result: Raw = Raw(b"null")

    @property
    def is_final(self) -> bool:
        return self.status not in ("wait", "inProgress", "blocked")


class TaskResults(_Message, frozen=True):
    results: list[TaskResult]


class DeviceStatus(_Message, frozen=True):
    current_date_time: datetime
    paper_present: bool
    cover_opened: bool = False
    fn_fiscal: bool = True


class DeviceStatusResult(_Message, frozen=True):
    device_status: DeviceStatus


class ShiftStatus(_Message, frozen=True):
    state: Literal["closed", "opened", "expired"]
    number: int


class ShiftStatusResult(_Message, frozen=True):
    shift_status: ShiftStatus


class DriveWarnings(_Message, frozen=True):
    memory_overflow: bool = False


class DriveStatus(_Message, frozen=True):
    fiscal_document_number: int
    fiscal_receipt_number: int
    warnings: DriveWarnings = DriveWarnings()


class DriveStatusResult(_Message, frozen=True):
    fn_status: DriveStatus


class DriveInfo(_Message, frozen=True):
    serial: str
    validity_date: datetime
    ffd_version: str


class DriveInfoResult(_Message, frozen=True):
    fn_info: DriveInfo


class Organization(_Message, frozen=True):
    vatin: str
    taxation_types: list[str]


class RegisteredDevice(_Message, frozen=True):
    registration_number: str


class Ofd(_Message, frozen=True):
    name: str | None = None


class RegistrationResult(_Message, frozen=True):
    organization: Organization
    device: RegisteredDevice
    ofd: Ofd | None = None


class DeviceInfo(_Message, frozen=True):
    serial: str | None = None


class DeviceInfoResult(_Message, frozen=True):
    device_info: DeviceInfo


class OfdStatus(_Message, frozen=True):
    not_sent_count: int
    not_sent_first_doc_number: int = 0
    # Text, because an empty queue gives a placeholder that need not be a valid date.
    not_sent_first_doc_date_time: str = ""


class OfdStatusResult(_Message, frozen=True):
    status: OfdStatus


class DocumentTags(_Message, frozen=True):
    signed_at: datetime = field(name="1012")
    number: int = field(name="1040")
    sign: Annotated[str, Meta(pattern=r"^[0-9A-Fa-f]+$")] = field(name="1077")
    """The printed fiscal sign is its last four bytes."""
    fiscal_document_type: str
    short: bool = False
    """The drive keeps only a summary. The server then reads the total as an integer, of unknown unit."""
    operation: int | None = field(name="1054", default=None)
    total: Decimal | None = field(name="1020", default=None)


class DocumentResult(_Message, frozen=True):
    tags: DocumentTags = field(name="documentTLV")


class FiscalParams(_Message, frozen=True):
    """Only the number is present if the server recovered the task after a link failure."""

    fiscal_document_number: int
    fiscal_document_sign: Annotated[str, Meta(pattern=r"^[0-9]{0,20}$")] | None = None
    fiscal_document_date_time: datetime | None = None
    total: Decimal | None = None
    shift_number: int | None = None
    fiscal_receipt_number: int | None = None


class PrintWarnings(_Message, frozen=True):
    not_printed: bool = False


class FiscalResult(_Message, frozen=True):
    fiscal_params: FiscalParams | None = None
    warnings: PrintWarnings | None = None


class Amount(_Message, frozen=True):
    sum: Decimal


class ReceiptTotals(_Message, frozen=True):
    payments: dict[str, Decimal]


class Totals(_Message, frozen=True):
    cash_drawer: Amount
    income: Amount
    outcome: Amount
    receipts: dict[str, ReceiptTotals]


class TotalsResult(_Message, frozen=True):
    shift_totals: Totals


class MarkingCheck(_Message, frozen=True):
    """Tag 2106."""

    imc_check_flag: bool = False
    imc_check_result: bool = False
    imc_status_info: bool = False
    imc_estimated_status_correct: bool = False
    ecr_stand_alone_flag: bool = False


class MarkingResult(_Message, frozen=True):
    driver_error: TaskError = TaskError()
    item_info_check_result: MarkingCheck = MarkingCheck()
