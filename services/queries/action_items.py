"""Lists the accounts, documents and shops that need an operator, each with its cause and next action."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from domain.environment import Environment
from handlers.ports import Store
from projections.document_kind import Advice, DocumentKinds, NextAction
from projections.processing_state import (
    DEFAULT_COMPLETION_LIMIT,
    OPEN_STATES,
    DocumentState,
    format_due_key,
    format_sort_key,
)
from projections.summary import KeyRange, Summary
from services.queries.overview import Outage, list_outages, list_scopes
from services.queries.refused_polls import RefusedPoll, list_refused_polls
from services.queries.shop_states import list_shop_states
from services.shops import ShopRecord

DEADLINE_WARNING_PERIOD = timedelta(hours=4)
"""An open document becomes an action item this long before its deadline."""

ActionItemKind = Literal[
    "account_refused",
    "rejected",
    "failed",
    "in_doubt",
    "reporting_limit",
    "resend_deadline",
    "overdue",
    "dead_letters",
]

_RESEND_CAUSE = "A send may have arrived. Unless a resend is answered in time, it is parked as in doubt."

_DEFAULT_ADVICE: dict[DocumentState, Advice] = {
    "rejected": Advice("retry", "Fix the cause and retry. If another replaces it, dismiss it."),
    "failed": Advice("retry", "It is no longer retried automatically. Fix the cause, then retry."),
    "in_doubt": Advice("decide", "Ask the authority whether it has it, and record the answer."),
    "retrying": Advice("retry", "Check the connection and the account, then retry."),
    "pending": Advice("reset", "Check that the workflow is running, then reset it."),
}


class ActionItem(Struct, frozen=True):
    """An account, a document or a shop that needs an operator."""

    problem: ActionItemKind
    due_at: datetime
    """The legal or resend deadline if the processing state has a `limit`, else arrival plus a day."""
    cause: str
    action: NextAction
    advice: str
    cursor: str
    """Pass the last item's cursor as `after` to get the next page."""
    document: Summary | None = None
    shop: ShopRecord | None = None
    outage: Outage | None = None
    refused_poll: RefusedPoll | None = None
    can_be_settled: bool = False
    """True for a pending document that its sender may never complete, such as after losing its disk."""

    @property
    def location(self) -> str:
        """The name of the shop or unit, or "" if there is none."""
        if summary := self.document or (self.outage and self.outage.oldest):
            return summary.processing_state.location
        return (self.shop and self.shop.device) or ""


async def list_action_items(
    store: Store, tenant: str, environment: Environment, now: datetime, limit: int = 50, after: str = ""
) -> list[ActionItem]:
    lower_bound, upper_bound = after and after + " ", format_sort_key(now + DEADLINE_WARNING_PERIOD)
    summaries: list[Summary] = []
    for scope in list_scopes(store, tenant, environment):
        summaries += await store.projections.query_range(scope, KeyRange("stuck_due", limit, lower_bound))
        summaries += await store.projections.query_range(
            scope, KeyRange("open_due", limit, lower_bound, upper_bound)
        )
    items = [item for summary in summaries if (item := build_action_item(store.kinds, summary, now))]
    for outage in await list_outages(store, tenant, environment):
        if outage.refusal:
            items.append(_build_account_item(store.kinds, outage, outage.refusal))
    items += map(_build_refused_poll_item, await list_refused_polls(store, tenant, environment))
    for state in await list_shop_states(store.records, tenant, environment, now):
        if state.shop.heartbeat.dead_letters:
            items.append(_build_dead_letter_item(state.shop))
    return sorted((item for item in items if item.cursor > after), key=lambda item: item.cursor)[:limit]


def build_action_item(kinds: DocumentKinds, summary: Summary, now: datetime) -> ActionItem | None:
    """Return the action item for `summary`, or None if the document needs no operator."""
    processing_state = summary.processing_state
    if processing_state.due_at is None or (
        processing_state.state in OPEN_STATES and processing_state.due_at >= now + DEADLINE_WARNING_PERIOD
    ):
        return None
    rules, state = summary.get_operator_rules(kinds), processing_state.state
    advice = rules.advice.get(state) or _DEFAULT_ADVICE[state]
    problem, cause = _describe_problem(kinds, summary)
    return ActionItem(
        problem,
        processing_state.due_at,
        f"{cause} {advice.cause}" if advice.cause else cause,
        advice.action,
        advice.text,
        format_due_key(processing_state, summary.id),
        summary,
        can_be_settled=state == "pending" and rules.can_be_settled,
    )


def _describe_problem(kinds: DocumentKinds, summary: Summary) -> tuple[ActionItemKind, str]:
    progress, state = summary.progress, summary.processing_state.state
    errors = (
        f"{error.field}: {error.message}" if error.field else error.message for error in progress.errors
    )
    error_text = " ".join(errors) or progress.error_message or ""
    match state:
        case "rejected" | "failed" | "in_doubt":
            return state, error_text
    suffix = f" {error_text}" if state == "retrying" else ""
    match summary.processing_state.limit:
        case "reporting":
            return "reporting_limit", kinds[summary.kind].reporting_limit_cause + suffix
        case "resend":
            return "resend_deadline", _RESEND_CAUSE + suffix
    return "overdue", "It has been open for most of a day, or longer." + suffix


def _build_account_item(kinds: DocumentKinds, outage: Outage, refusal: Summary) -> ActionItem:
    oldest_state = outage.oldest.processing_state
    return ActionItem(
        "account_refused",
        oldest_state.due_at or oldest_state.received_at,
        refusal.progress.error_message or "",
        "fix_account",
        f"{kinds[outage.kind].authority_name} accepts nothing from this account until it is fixed."
        " The waiting documents are then sent automatically.",
        # "!" sorts before every deadline.
        f"!{format_due_key(oldest_state, outage.oldest.id)}",
        outage=outage,
    )


def _build_refused_poll_item(refused_poll: RefusedPoll) -> ActionItem:
    processing_state = refused_poll.summary.processing_state
    return ActionItem(
        "account_refused",
        processing_state.due_at or processing_state.received_at,
        refused_poll.message,
        "fix_account",
        f"No {refused_poll.summary.kind} is confirmed by the {refused_poll.service_name} until its account is"
        " fixed. The waiting documents are then confirmed automatically.",
        f"!{format_due_key(processing_state, refused_poll.summary.id)}",
        refused_poll=refused_poll,
    )


def _build_dead_letter_item(shop: ShopRecord) -> ActionItem:
    heartbeat = shop.heartbeat
    due_at = (heartbeat.oldest_dead_at or shop.last_seen).astimezone(
        shop.last_seen.tzinfo
    ) + DEFAULT_COMPLETION_LIMIT
    return ActionItem(
        "dead_letters",
        due_at,
        f"The shop stopped uploading {heartbeat.dead_letters:,} of its receipts, after repeated refusals.",
        "visit_shop",
        "Read the cause in the shop's dead-letter queue, fix it, and queue them again there.",
        f"{format_sort_key(due_at)} {heartbeat.installation}",
        shop=shop,
    )
