"""Signs one sale at most once.

The task's `uuid` and the drive's last document number are stored before the task is posted. The sale gets a
new `uuid` only when the old task can no longer run and the drive shows that it signed nothing.
"""

from domain.russia import Feature, ResolvedSale
from edge_agent.register.archive import (
    ArchivedDocument,
    DocumentType,
    convert_to_kopecks,
    find_signed_document,
    match_document,
)
from edge_agent.register.atol import tasks
from edge_agent.register.atol.client import PRINT_TIMEOUT_S, Task, decode_result
from edge_agent.register.atol.device import (
    AtolDevice,
    AtolState,
    decode_fiscal_result,
    get_print_state,
    round_money,
)
from edge_agent.register.atol.error_codes import MARKING_TIMEOUT, MARKING_UNCHECKED, build_register_error
from edge_agent.register.atol.responses import FiscalParams, FiscalResult, MarkingCheck, MarkingResult
from edge_agent.register.cash import get_cash_payout, require_cash
from edge_agent.register.errors import Cause, RegisterError, ResponseLostError, retry_register_operation
from edge_agent.register.outcomes import (
    InDoubt,
    Intent,
    Outcome,
    PrintState,
    Refused,
    Signed,
    StoreIntent,
    build_failure_outcome,
)
from edge_agent.register.shift import Cashier


class AtolSignTransaction:
    def __init__(
        self,
        device: AtolDevice,
        required_inn: str | None,
        sale: ResolvedSale,
        store_intent: StoreIntent,
        stored_intent: Intent | None,
    ) -> None:
        self._device = device
        self._required_inn = required_inn
        self._sale = sale
        self._store_intent = store_intent
        # Set while a posted task may have signed.
        self._pending_intent = stored_intent
        self._confirmed_intent: Intent | None = None
        self._unchecked_error_count = 0

    async def execute(self) -> Outcome:
        try:
            return await retry_register_operation(self._run_attempt)
        except RegisterError as error:
            return build_failure_outcome(error, has_intent=bool(self._pending_intent))

    async def _run_attempt(self) -> Outcome:
        if resolved := await self._resolve_intent():
            return resolved
        state = await self._device.read_own_state(self._required_inn)
        state.require_ready()
        if refusal := await self._check_sale(state):
            return refusal
        state = await self._device.open_shift(state, Cashier.from_sale(self._sale))
        if isinstance(marking_checks := await self._check_marking_codes(), Refused):
            return marking_checks
        if marking_checks:
            state = await self._device.read_state()  # The check may have taken minutes.
        position = state.position
        await self._device.load_identity(position.drive_serial, position.shift_number)
        intent = Intent(
            position.drive_serial,
            position.last_document,
            position.shift_number,
            position.last_receipt + 1,
            state.clock,
            self._sale.type.is_correction,
            self._device.client.generate_task_id(),
        )
        await self._store_intent(intent)
        self._pending_intent = intent
        return await self._post_receipt(intent, marking_checks)

    async def _check_sale(self, state: AtolState) -> Refused | None:
        """Make every check that needs no open shift and uses no paper."""
        sale = self._sale
        identity = await self._device.load_identity(state.position.drive_serial, state.shift.number)
        if not identity.tax_systems & sale.tax_system.code:
            return Refused(f"The register is not registered for the tax system {sale.tax_system}.")
        if state.drive_info.ffd_version != "1.2":
            for feature, path in sale.list_features():
                if feature in (Feature.MARKING, Feature.CORRECTION):
                    return Refused.from_field(path, "This needs a register that is registered for FFD 1.2.")
        if payout := get_cash_payout(sale):
            require_cash(payout, (await self._device.read_totals(state)).cash_in_drawer)
        return None

    async def _check_marking_codes(self) -> dict[int, MarkingCheck] | Refused:
        """Have the drive check each code, and return the results by line index."""
        sale = self._sale
        params = {
            index: tasks.build_marking_params(item, item.marking, sale)
            for index, item in enumerate(sale.items)
            if item.marking
        }
        if not params:
            return {}
        check_tasks: list[Task] = [
            {"type": "clearMarkingCodeValidationResult"},
            {"type": "validateMarks", "params": list(params.values())},
        ]
        _, raw_results = await self._device.client.run_tasks(check_tasks, PRINT_TIMEOUT_S)
        results = decode_result(raw_results, list[MarkingResult])
        if len(results) != len(params):
            raise ResponseLostError(f"ATOL Web Requests returned {len(results)} of {len(params)} results.")
        for index, result in zip(params, results, strict=True):
            if message := _find_marking_error(result):
                path = "items", sale.get_request_index(index), "marking"
                return Refused.from_field(path, message, result.driver_error.code or None)
        return {index: result.item_info_check_result for index, result in zip(params, results, strict=True)}

    async def _post_receipt(self, intent: Intent, marking_checks: dict[int, MarkingCheck]) -> Outcome:
        task = tasks.build_receipt_task(self._sale, marking_checks)
        try:
            result = await self._device.run_printing_task(task, intent.task_id)
        except RegisterError as error:
            if error.code is None:
                raise
            # Even a task that reports an error may have signed: the link can fail after the close.
            if resolved := await self._resolve_intent():
                return resolved
            if error.cause is Cause.CONTENT:
                return Refused(error.message, error.code)
            if error.code == MARKING_UNCHECKED:
                self._unchecked_error_count += 1
                # A power cut explains one such error. A repeat would block the queue indefinitely.
                if self._unchecked_error_count > 1:
                    return Refused.from_field(
                        self._get_marking_path(marking_checks), error.message, error.code
                    )
            raise
        self._confirmed_intent = intent
        if signed := await self._read_result(intent, result):
            return signed
        raise RegisterError(Cause.STATE, "The task's result does not match the sale.")

    def _get_marking_path(self, marking_checks: dict[int, MarkingCheck]) -> tuple[str | int, ...]:
        """Return the path of the only marked line, or of all lines: the error does not identify a code."""
        indexes = {self._sale.get_request_index(index) for index in marking_checks}
        return ("items", *indexes, "marking") if len(indexes) == 1 else ("items",)

    async def _resolve_intent(self) -> Signed | InDoubt | None:
        """Return the outcome of `_pending_intent`, or None if there is none or its task did not sign."""
        if not (intent := self._pending_intent):
            return None
        if intent.task_id:
            task_result = await self._device.client.fence_task(intent.task_id)
            try:
                result = decode_fiscal_result(task_result.result)
            except ResponseLostError:
                # The server would return the same invalid result on every retry, so read the drive.
                if task_result.status == "ready":
                    self._confirmed_intent = intent
            else:
                if result.fiscal_params:
                    self._confirmed_intent = intent
                if signed := await self._read_result(intent, result):
                    return signed
        state = await self._device.read_own_state(self._required_inn)
        position = state.position
        found = await find_signed_document(
            self._device,
            self._sale,
            intent,
            position.drive_serial,
            position.last_document,
            is_confirmed=intent is self._confirmed_intent,
        )
        if isinstance(found, ArchivedDocument):
            paper = PrintState.UNKNOWN if state.has_paper else PrintState.PENDING
            return await self._build_signed(intent, found, paper)
        if not found:
            self._pending_intent = None
        return found

    async def _read_result(self, intent: Intent, result: FiscalResult) -> Signed | None:
        """Return the outcome if `result` is a complete record of this sale's document."""
        params = result.fiscal_params
        document = params and _parse_document(params, self._sale, intent)
        if not (params and document and match_document(document, self._sale, intent)):
            return None
        return await self._build_signed(
            intent, document, get_print_state(result), params.shift_number, params.fiscal_receipt_number
        )

    async def _build_signed(
        self,
        intent: Intent,
        document: ArchivedDocument,
        paper: PrintState,
        shift_number: int | None = None,
        receipt_number: int | None = None,
    ) -> Signed:
        identity = await self._device.load_identity(intent.drive_serial, intent.shift_number)
        doc = identity.build_fiscal_doc(
            document,
            self._sale.type,
            shift_number or intent.shift_number,
            receipt_number or intent.receipt_number,
        )
        return Signed(doc, paper if self._sale.print else PrintState.SKIPPED)


def _parse_document(params: FiscalParams, sale: ResolvedSale, intent: Intent) -> ArchivedDocument | None:
    signed_at, sign, total = params.fiscal_document_date_time, params.fiscal_document_sign, params.total
    if not (signed_at and total and sign):
        return None
    if params.fiscal_document_number <= intent.last_document:
        return None
    return ArchivedDocument(
        DocumentType.CORRECTION if intent.is_correction else DocumentType.RECEIPT,
        False,
        signed_at.replace(tzinfo=None, second=0, microsecond=0),
        params.fiscal_document_number,
        int(sign),
        sale.type.code,
        convert_to_kopecks(round_money(total)),
    )


def _find_marking_error(result: MarkingResult) -> str | None:
    """Return why the code is refused. A check that could not be made does not stop a sale."""
    check, driver_error = result.item_info_check_result, result.driver_error
    if driver_error.code not in (0, MARKING_TIMEOUT):
        error = build_register_error(driver_error.code, driver_error.description or "")
        if error.cause not in (Cause.CONTENT, Cause.UNKNOWN):
            raise error
        return error.message
    if check.imc_check_flag and not check.imc_check_result:
        return "The marking code failed its check. Do not sell this item."
    if check.imc_status_info and not check.imc_estimated_status_correct:
        return "The marking system does not allow this operation for the code. Do not sell this item."
    return None
