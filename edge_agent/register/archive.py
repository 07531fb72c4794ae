"""Reads a fiscal drive's archive, to find what was signed while the agent had no response."""

from datetime import datetime, timedelta
from decimal import Decimal
from enum import IntEnum
from typing import NamedTuple, Protocol

from msgspec import UNSET

from domain.russia import FiscalDoc, ResolvedSale, SaleType, build_qr_text
from edge_agent.register.errors import Cause, RegisterError
from edge_agent.register.outcomes import DrivePosition, InDoubt, Intent, PrintState
from edge_agent.register.shift import ClosedShift, OpenedShift
from edge_agent.register.status import ArchiveScan

_SALE_TYPES: dict[int | None, SaleType] = {type.code: type for type in SaleType if not type.is_correction}
_CLOCK_TOLERANCE = timedelta(hours=1)
_MAX_DOCUMENTS_TO_SEARCH = 500
# A document's time has no seconds, and the drive may be slow.
_MIN_TIME_OFFSET, _MAX_TIME_OFFSET = timedelta(minutes=-1), timedelta(minutes=10)
_MISMATCH_MESSAGE = "The drive has a new document whose type or total differs from the sale's."


class DocumentType(IntEnum):
    OTHER = 0
    SHIFT_OPEN = 2
    RECEIPT = 3
    STRICT_FORM = 4
    SHIFT_CLOSE = 5
    CORRECTION = 31
    STRICT_FORM_CORRECTION = 41


_SHIFT_REPORT_TYPES = (DocumentType.SHIFT_OPEN, DocumentType.SHIFT_CLOSE)


class ArchivedDocument(NamedTuple):
    type: int
    is_acknowledged: bool
    signed_at: datetime
    number: int
    sign: int
    operation: int | None = None
    total: int | None = None
    """In kopecks. None for a report, and for a receipt whose record has no reliable total."""

    @property
    def is_receipt(self) -> bool:
        return self.is_correction or self.type in (DocumentType.RECEIPT, DocumentType.STRICT_FORM)

    @property
    def is_correction(self) -> bool:
        return self.type in (DocumentType.CORRECTION, DocumentType.STRICT_FORM_CORRECTION)


class RegisterIdentity(NamedTuple):
    drive_serial: str
    inn: str
    registration_number: str
    tax_systems: int
    """A bit mask of `TaxSystem.code`."""
    serial: str | None
    ofd_name: str | None

    def require_inn(self, required_inn: str | None) -> None:
        if required_inn and self.inn != required_inn:
            raise RegisterError(
                Cause.OWNER,
                f"The register belongs to INN {self.inn}, and this agent to INN {required_inn}. "
                "Connect the shop's own register.",
            )

    def build_fiscal_doc(
        self, document: ArchivedDocument, sale_type: SaleType, shift_number: int, receipt_number: int
    ) -> FiscalDoc:
        total = convert_to_roubles(document.total or 0)
        return FiscalDoc(
            fiscal_doc_number=document.number,
            fiscal_sign=str(document.sign),
            fiscal_datetime=document.signed_at,
            fn_number=self.drive_serial,
            kkt_number=self.serial,
            rn_kkt=self.registration_number,
            inn=self.inn,
            ofd_name=self.ofd_name,
            shift_number=shift_number,
            receipt_number=receipt_number,
            total=total,
            qr_code_data=build_qr_text(
                signed_at=document.signed_at,
                total=total,
                fn_number=self.drive_serial,
                number=document.number,
                sign=document.sign,
                sale_type=sale_type,
            ),
            is_correction=document.is_correction or UNSET,
        )


class Archive(Protocol):
    async def read_position(self) -> DrivePosition: ...

    async def read_clock(self) -> datetime: ...

    async def find_document(self, number: int) -> ArchivedDocument | None: ...

    async def load_identity(self, drive_serial: str, shift_number: int) -> RegisterIdentity: ...


def convert_to_kopecks(amount: Decimal) -> int:
    return int(amount * 100)


def convert_to_roubles(kopecks: int) -> Decimal:
    return Decimal(kopecks).scaleb(-2)


def match_document(document: ArchivedDocument, sale: ResolvedSale, intent: Intent) -> ArchivedDocument | None:
    """Return `document` if it could be the one that the attempt with `intent` signed for `sale`."""
    expected = document._replace(operation=sale.type.code, total=convert_to_kopecks(sale.total))
    # An absent value must match: concluding that nothing was signed would sign the sale twice.
    is_match = (
        document.is_receipt
        and document.is_correction == intent.is_correction
        and document.operation in (None, expected.operation)
        and document.total in (None, expected.total)
    )
    return expected if is_match else None


async def find_signed_document(
    archive: Archive,
    sale: ResolvedSale,
    intent: Intent,
    drive_serial: str,
    last_document: int,
    *,
    is_confirmed: bool,
) -> ArchivedDocument | InDoubt | None:
    """Return the document that the attempt with `intent` signed, or None if it signed nothing.

    `is_confirmed` means that the register reported the attempt as successful.
    """
    expected_number = intent.last_document + 1
    if drive_serial != intent.drive_serial:
        return _build_in_doubt(intent, f"The register now has fiscal drive {drive_serial}.")
    if not 0 <= last_document - intent.last_document <= _MAX_DOCUMENTS_TO_SEARCH:
        return _build_in_doubt(intent, f"The drive's last document is now {last_document}.")
    matches, may_be_signed = [], False
    for number in range(expected_number, last_document + 1):
        if not (document := await archive.find_document(number)):
            return _build_in_doubt(intent, f"The drive cannot find document {number}.")
        if match := match_document(document, sale, intent):
            matches.append(match)
        # The layout of a correction's record is unconfirmed, so a mismatch does not prove it unsigned.
        may_be_signed |= is_confirmed or (intent.is_correction and document.type not in _SHIFT_REPORT_TYPES)
    if not matches:
        return _build_in_doubt(intent, _MISMATCH_MESSAGE) if may_be_signed else None
    first_match = matches[0]
    is_within_window = _MIN_TIME_OFFSET <= first_match.signed_at - intent.register_time <= _MAX_TIME_OFFSET
    if len(matches) == 1 and first_match.number == expected_number and is_within_window:
        return first_match
    numbers = ", ".join(str(document.number) for document in matches[:10])
    return _build_in_doubt(intent, f"Receipts for the same amount may be another program's: {numbers}.")


async def scan_archive_after(archive: Archive, start: DrivePosition, max_documents: int) -> ArchiveScan:
    end = await archive.read_position()
    if end.drive_serial != start.drive_serial:
        return ArchiveScan(
            end, incomplete_reason=f"Drive {start.drive_serial} has left the register and cannot be searched."
        )
    # The archive omits a receipt's shift number and receipt number, so count them from `start`.
    shift_number, receipt_number = start.shift_number, start.last_receipt
    receipts: list[tuple[SaleType, FiscalDoc]] = []
    for number in range(start.last_document + 1, end.last_document + 1):
        document = (
            await archive.find_document(number) if number <= start.last_document + max_documents else None
        )
        if not document or (document.is_receipt and document.total is None):
            reason = (
                f"Documents {number} to {end.last_document} of drive {end.drive_serial} were not searched."
            )
            return ArchiveScan(end, receipts, reason)
        if document.type == DocumentType.SHIFT_OPEN:
            shift_number, receipt_number = shift_number + 1, 0
        elif document.operation:
            receipt_number += 1
        if sale_type := _SALE_TYPES.get(document.operation):
            identity = await archive.load_identity(end.drive_serial, end.shift_number)
            receipts.append(
                (sale_type, identity.build_fiscal_doc(document, sale_type, shift_number, receipt_number))
            )
    return ArchiveScan(end, receipts)


async def scan_recent_archive(archive: Archive, max_age: timedelta) -> ArchiveScan:
    """Scan by `max_age`, for a buffer that has no stored position for this register."""
    end, since = await archive.read_position(), await archive.read_clock() - max_age - _CLOCK_TOLERANCE
    for number in range(end.last_document, 0, -1):
        document = await archive.find_document(number)
        if not document or document.signed_at < since:
            break
        if document.is_receipt:
            return ArchiveScan(
                end, incomplete_reason=f"Drive {end.drive_serial} has receipts from that time or later."
            )
    return ArchiveScan(end)


async def find_opened_shift(archive: Archive, paper: PrintState) -> OpenedShift:
    """Return the document that opened the current shift."""
    position = await archive.read_position()
    # Reports of other types may lie between the shift's opening and its receipts.
    for number in range(position.last_document - position.last_receipt, 0, -1):
        if not (report := await archive.find_document(number)):
            break
        if report.type == DocumentType.SHIFT_OPEN:
            return OpenedShift(
                position.shift_number,
                position.drive_serial,
                number,
                str(report.sign),
                report.signed_at,
                paper,
            )
    raise RegisterError(Cause.DRIVE, "The shift is open, but the drive cannot find its opening report.")


async def find_closed_shift(archive: Archive, paper: PrintState) -> ClosedShift | None:
    """Return the drive's last document if it closed a shift."""
    position = await archive.read_position()
    report = await archive.find_document(position.last_document)
    if not report or report.type != DocumentType.SHIFT_CLOSE:
        return None
    return ClosedShift(
        position.shift_number,
        position.last_receipt,
        position.drive_serial,
        report.number,
        str(report.sign),
        report.signed_at,
        paper,
    )


def _build_in_doubt(intent: Intent, reason: str) -> InDoubt:
    instruction = (
        f"Check at the OFD whether document {intent.last_document + 1} of drive {intent.drive_serial}, "
        f"made at about {intent.register_time:%Y-%m-%d %H:%M}, is this sale."
    )
    return InDoubt(Cause.DRIVE, f"{reason} {instruction}", needs_person=True)
