"""Sends the buffered sales and cash moves to the register, one at a time and in order.

A crash needs no separate recovery: a stored intent puts its sale or cash move at the head of the queue.

Alerts:
- `cash_move_unknown`: A cash move may or may not be recorded. It lasts until the next one is, or a restart.
- `refund_waits`: The drawer has too little cash for a refund. Other sales continue.
- `register_stopped`: A sale waits, because the register reports an error or the shift was closed.
- `register_timeout`: A sale waits, because the register does not respond.
"""

import asyncio
from datetime import datetime, timedelta
from functools import partial

from domain.diagnostics import Diagnostic
from domain.russia import ResolvedSale, convert_late_sale
from domain.russia.corrections import MAX_SIGNING_DELAY
from domain.russia.stored_sale import decode_sale
from edge_agent.alerts import AlertRegistry
from edge_agent.policy import EdgePolicy
from edge_agent.register import (
    CashMoved,
    CashOutcome,
    Cause,
    InDoubt,
    Outcome,
    Postponed,
    Refused,
    RegisterDriver,
    RegisterError,
    Signed,
)
from edge_agent.register.outcomes import build_failure_outcome
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.cash_queue import BufferedCashMove, CashQueue
from edge_agent.storage.receipt import BufferedReceipt
from edge_agent.storage.recovery_state import read_recovery_state
from edge_agent.storage.shop_state import ShopState
from edge_agent.storage.sign_queue import ConcurrentDecisionError, SignQueue, decode_intent
from edge_agent.timing import Cooldown, ReceiptWaiters
from edge_agent.workers.reconciliation import extend_search, reconcile_with_drive
from edge_agent.workers.resend_check import find_sale_hold, is_possibly_recorded

# A retry after any other cause opens a receipt and cancels it, which uses paper.
_PAPERLESS_RETRY_CAUSES = (Cause.LINK, Cause.BUSY, Cause.PAPER, Cause.OWNER)
_ALERT_CODES = {Cause.LINK: "register_timeout", Cause.OWNER: "wrong_register"}
# An unknown error on more sales than this concerns the register, not their content.
_MAX_UNEXPLAINED_FAILURES = 3
# After a loss, sales wait while this many older documents are read. The rest are read between sales.
_MAX_BLOCKING_DOCUMENTS = 1000
# A lost buffer's request to the register may be in transit until TCP stops retransmitting it.
_MAX_TRANSIT_SECONDS = 15 * 60
_MOVE_IN_DOUBT_MESSAGE = "The buffer was restored or lost, and the register may already have this cash move."
_PAUSED_ALERT = Diagnostic(
    "register_stopped", "Sales wait, as the shift was closed. Open a shift or make a sale to retry them."
)


class SigningWorker:
    def __init__(
        self, buffer: Buffer, register: RegisterDriver, policy: EdgePolicy, alerts: AlertRegistry
    ) -> None:
        self.wake_event = asyncio.Event()
        self.waiters, self.cash_waiters = ReceiptWaiters(), ReceiptWaiters()
        self.queue, self.cash_queue = SignQueue(buffer), CashQueue(buffer)
        self.job_lock = asyncio.Lock()
        """Held from choosing a sale or cash move until its outcome is stored."""
        self._buffer, self._register, self._policy, self._alerts = buffer, register, policy, alerts
        self._timing, self._shop_state = buffer.timing, ShopState(buffer)
        register.required_inn = register.required_inn or self._shop_state.get_inn()
        self._paused_sequence = self._shop_state.get_paused_sequence()
        self._failure_count = 0
        self._is_wasting_paper = False
        self.history_event: asyncio.Event | None = None
        """Set once the first download of the device's history has finished or failed."""
        self._is_reconciled = False
        self._transit_period = Cooldown(self._timing)
        self._transit_period.start(_MAX_TRANSIT_SECONDS)
        self._searched_count = 0
        self._last_sequence_at_start = buffer.get_last_sequence()
        self._last_move_at_start = move.number if (move := self.cash_queue.find_last_move()) else 0
        # A refund with insufficient cash must not block the later sales that would supply the cash.
        self._skipped_sequence = 0
        self._skip_cooldown = Cooldown(self._timing)
        # For each sale that failed with an unknown error, whether another sale has been signed since.
        self._unexplained_failures: dict[int, bool] = {}

    @property
    def error_message(self) -> str | None:
        return next((diagnostic.message for diagnostic in self._alerts.get_alerts("signer")), None)

    def report_timeout(self) -> None:
        if not self.error_message:
            message = f"The register has not finished in {self._policy.wait_seconds:g} s."
            self._alerts.set_alerts("signer", Diagnostic("register_timeout", message))

    async def pause_failing_sales(self) -> None:
        """Stop retrying until a new sale or `resume`, because each retry would reopen the closed shift."""
        if self._is_wasting_paper or self._unexplained_failures:
            await self._store_pause(self._buffer.get_last_sequence())

    async def resume_sales(self) -> None:
        if self._paused_sequence is not None:
            await self._store_pause(None)
        self.wake_event.set()

    async def run_cycle(self) -> float:
        """Run the queued jobs until one blocks, and return the delay in seconds before the next cycle."""
        try:
            is_searching = await self._search_drive()
        except RegisterError as error:
            if not self._find_next_job():
                return self._policy.watch_seconds
            return self._handle_failure(Postponed(error.cause, error.message))
        while True:
            async with self.job_lock:
                await self._buffer.clock_monitor.apply_step()
                if not (job := self._find_next_job()):
                    break
                failure = await (
                    self._process_sale(job) if isinstance(job, BufferedReceipt) else self._process_move(job)
                )
                if failure:
                    return self._handle_failure(failure)
        self.waiters.release_all()
        is_paused = self._is_paused() and self.queue.find_next_sale()
        self._alerts.set_alerts("signer", _PAUSED_ALERT if is_paused else None)
        if not self._skipped_sequence:
            self._alerts.set_alerts("skipped")
            self._unexplained_failures.clear()
        return 0 if is_searching else self._policy.watch_seconds

    async def _search_drive(self) -> bool:
        """Read the documents that the buffer may lack. Return whether older ones may remain."""
        if not self._is_reconciled:
            await reconcile_with_drive(
                self._buffer, self._register, self._last_sequence_at_start, self.history_event
            )
            self._is_reconciled = True
        while document_count := await extend_search(self._buffer, self._register):
            self._searched_count += document_count
            if self._searched_count >= _MAX_BLOCKING_DOCUMENTS:
                return True
        return False

    def _find_next_job(self) -> BufferedReceipt | BufferedCashMove | None:
        if self._skip_cooldown.is_expired:
            self._skipped_sequence = 0
        move, sale = self.cash_queue.find_next_move(), self.queue.find_next_sale(self._skipped_sequence)
        if sale and sale.intent:
            return sale
        if not sale or self._is_paused():
            return move
        return move if move and (move.encoded_intent or move.after_sequence < sale.sequence) else sale

    def _is_paused(self) -> bool:
        return self._paused_sequence is not None and self._paused_sequence == self._buffer.get_last_sequence()

    async def _store_pause(self, sequence: int | None) -> None:
        await self._shop_state.store_paused_sequence(sequence)
        self._paused_sequence = sequence

    async def _process_sale(self, receipt: BufferedReceipt) -> Postponed | InDoubt | None:
        """Sign the sale and store the outcome. Return the outcome if it blocks the queue."""
        stored_sale = decode_sale(self._buffer.load_sale(receipt))
        if not receipt.intent and self._may_have_late_documents():
            try:
                await reconcile_with_drive(self._buffer, self._register, last_sequence=0, history_event=None)
            except RegisterError as error:
                return Postponed(error.cause, error.message)
        if hold := find_sale_hold(self._buffer, receipt, stored_sale):
            await self.queue.hold_matched_sale(hold)
            self.waiters.release(receipt.sequence)
            return None
        try:
            outcome = await self._sign_sale(receipt, stored_sale)
        except ConcurrentDecisionError:
            return None
        failures = self._unexplained_failures
        is_unexplained = isinstance(outcome, Postponed) and outcome.cause is Cause.UNKNOWN
        if isinstance(outcome, Postponed) and is_unexplained and failures.get(receipt.sequence):
            # The register signs other sales, so the error concerns this one.
            outcome = Refused(outcome.message, outcome.code)
        await self.queue.record_outcome(receipt, outcome)
        self.waiters.release(receipt.sequence)
        if isinstance(outcome, Postponed) and outcome.cause is Cause.CASH:
            self._skip_sale(receipt, Diagnostic("refund_waits", outcome.message))
        elif isinstance(outcome, Postponed) and is_unexplained and self._record_unexplained(receipt):
            self._skip_sale(receipt, Diagnostic("register_stopped", outcome.message))
        elif failure := self._check_outcome(outcome):
            return failure
        else:
            failures.pop(receipt.sequence, None)
        if isinstance(outcome, Signed):
            self._register.required_inn = self._register.required_inn or outcome.doc.inn
            failures.update(dict.fromkeys(failures, True))
        return None

    def _may_have_late_documents(self) -> bool:
        """Return whether a lost buffer's request may have been signed since the search at startup."""
        if self._transit_period.is_expired:
            return False
        detected_at = read_recovery_state(self._buffer.database).loss_detected_at
        return detected_at is not None and self._timing.get_unix_time() < detected_at + _MAX_TRANSIT_SECONDS

    async def _sign_sale(self, receipt: BufferedReceipt, stored_sale: ResolvedSale) -> Outcome:
        try:
            sale = await self._convert_if_late(stored_sale, datetime.fromisoformat(receipt.sold_at))
        except RegisterError as error:
            return build_failure_outcome(error, has_intent=bool(receipt.intent))
        outcome = await self._register.sign(
            sale, partial(self.queue.store_intent, receipt), decode_intent(receipt)
        )
        if isinstance(outcome, Refused) and sale is not stored_sale:
            return Refused(
                f"The sale is from an earlier day, so it needs a correction. {outcome.message}", outcome.code
            )
        return outcome

    async def _convert_if_late(self, sale: ResolvedSale, sold_at: datetime) -> ResolvedSale:
        """Return `sale`, or its correction if both the host's clock and the register's show it to be late.

        One clock is not enough: a jump of the host's would turn a new sale into a correction.
        """
        now = self._timing.now()
        if sale.correction or now - sold_at <= MAX_SIGNING_DELAY:
            return sale
        drift = timedelta(seconds=(await self._register.status()).clock_drift_s)
        # A host clock that is slow now was slow at the sale too.
        return convert_late_sale(sale, max(sold_at, sold_at + drift), now + drift)

    async def _process_move(self, buffered: BufferedCashMove) -> Postponed | InDoubt | None:
        # A cash move leaves no document, so only the history can show that the buffer is behind.
        if self.history_event and not buffered.intent:
            await self.history_event.wait()
        if await self.cash_queue.apply_recovered_move(buffered):
            self.cash_waiters.release(buffered.number)
            return None
        outcome = await self._send_move(buffered)
        await self.cash_queue.record_outcome(buffered, outcome)
        self.cash_waiters.release(buffered.number)
        if isinstance(outcome, InDoubt) and outcome.needs_person:
            self._alerts.set_alerts("cash", Diagnostic("cash_move_unknown", outcome.message))
        elif isinstance(outcome, CashMoved):
            self._alerts.set_alerts("cash")
            # The drawer may now cover a refund that was skipped.
            self._skipped_sequence = 0
            await self.resume_sales()
        return self._check_outcome(outcome)

    async def _send_move(self, buffered: BufferedCashMove) -> CashOutcome:
        was_waiting = buffered.number <= self._last_move_at_start
        try:
            if not buffered.intent and await is_possibly_recorded(
                self._buffer, self._register, buffered, was_waiting_at_start=was_waiting
            ):
                return InDoubt(Cause.DRIVE, _MOVE_IN_DOUBT_MESSAGE, needs_person=True)
        except RegisterError as error:
            return Postponed(error.cause, error.message, error.code)
        store_intent = partial(self.cash_queue.store_intent, buffered)
        return await self._register.move_cash(buffered.move, store_intent, buffered.intent)

    def _check_outcome(self, outcome: Outcome | CashOutcome) -> Postponed | InDoubt | None:
        """Return `outcome` if it blocks the queue. Otherwise reset the failure state."""
        if isinstance(outcome, Postponed) or (isinstance(outcome, InDoubt) and not outcome.needs_person):
            return outcome
        self._failure_count, self._is_wasting_paper = 0, False
        self._alerts.set_alerts("signer")
        return None

    def _record_unexplained(self, receipt: BufferedReceipt) -> bool:
        """Record an unknown error of `receipt`, unless too many sales have one. Return whether it did."""
        failures = self._unexplained_failures
        if receipt.sequence in failures or len(failures) < _MAX_UNEXPLAINED_FAILURES:
            failures[receipt.sequence] = False
        return receipt.sequence in failures

    def _skip_sale(self, receipt: BufferedReceipt, alert: Diagnostic) -> None:
        self._skipped_sequence = receipt.sequence
        self._skip_cooldown.start(self._policy.backoff_max_seconds)
        self._alerts.set_alerts("skipped", alert)

    def _handle_failure(self, outcome: Postponed | InDoubt) -> float:
        code = _ALERT_CODES.get(outcome.cause, "register_stopped")
        self._alerts.set_alerts("signer", Diagnostic(code, outcome.message))
        self.waiters.release_all()
        self.cash_waiters.release_all()
        self._failure_count += 1
        self._is_wasting_paper = outcome.cause not in _PAPERLESS_RETRY_CAUSES
        max_delay_seconds = None if self._is_wasting_paper else self._policy.watch_seconds
        return self._policy.calculate_backoff_seconds(
            self._failure_count - 1, self._timing.rng, max_delay_seconds
        )
