"""Shows progress bars on standard error when it is a terminal."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import get_args

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from domain.environment import Environment
from handlers.ports import Store
from services import scan
from services.accounts import list_tenants
from services.queries.overview import list_scopes


@contextmanager
def show_progress(
    total: int | None = None, stage_totals: Mapping[str, int | None] | None = None
) -> Iterator[scan.ProgressCallback]:
    """Yield a callback that adds a bar when each stage starts. `total` may be an estimate."""
    if not sys.stderr.isatty():
        yield scan.ignore_progress
        return
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task_ids: dict[str, TaskID] = {}

        def advance_stage(stage: str, increment: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = bars.add_task(stage, total=(stage_totals or {}).get(stage, total) or None)
            bars.advance(task_ids[stage], increment)

        yield advance_stage


async def estimate_document_count(store: Store) -> int | None:
    """Return the approximate document count, or None if standard error is not a terminal."""
    if not sys.stderr.isatty():
        return None
    return sum(
        [
            (await store.projections.count_by_state(scope)).total()
            for tenant in await list_tenants(store.records)
            for environment in get_args(Environment)
            for scope in list_scopes(store, tenant.id, environment)
        ]
    )
