"""`fiscalflow restored`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.action_results",
    "fiscalflow.cli.common.store_factory",
    "fiscalflow.runtime.data_directory",
    "fiscalflow.runtime.directory_lock",
    "fiscalflow.runtime.host_checkpoint",
    "services.accounts",
    "services.lost_interval",
    "services.maintenance.restore",
    "services.maintenance.table_restore",
    "shlex",
]

import logging
import shlex
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import CommandError
from fiscalflow.cli.common.action_results import format_document_count, print_results
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import ActorOption, DataOption, JsonOption
from fiscalflow.cli.common.store_factory import (
    is_azure_selected,
    load_common_settings,
    open_services,
    open_store,
)
from fiscalflow.cli.common.terminal import print_json, print_line, print_stderr
from fiscalflow.cli.common.validation import resolve_actor
from fiscalflow.runtime.data_directory import (
    MissingMasterKeyError,
    load_master_key,
    open_host_database,
    require_database,
)
from fiscalflow.runtime.directory_lock import lock_directory
from fiscalflow.runtime.host_checkpoint import accept_database, find_last_checkpoint_time, list_revoked_hashes
from services.accounts import WrongMasterKeyError
from services.lost_interval import CLOCK_TOLERANCE, IssueTimeLimits
from services.maintenance.restore import RestoreResult, accept_restored_store, discard_secrets
from services.maintenance.table_restore import TableRestore

app = AsyncTyper(log_level=logging.ERROR)

_REPEAT_CHANGES_MESSAGE = (
    "Repeat any other change since the backup, and check `fiscalflow key list`: a key that was revoked"
    " since may work again."
)

DiscardSecretsOption = Annotated[
    bool,
    typer.Option("--discard-secrets", help="The master key is lost: delete units, accounts and webhooks."),
]
TablesOption = Annotated[
    bool,
    typer.Option(
        "--tables", help="On Azure: only Table Storage was emptied or rolled back. No doubt arises."
    ),
]


@app.async_command("restored")
async def process_restore(
    data: DataOption = None,
    by: ActorOption = None,
    should_discard_secrets: DiscardSecretsOption = False,
    is_tables_only: TablesOption = False,
    as_json: JsonOption = False,
) -> None:
    """After a restore, mark documents that may have been fiscalised as in doubt. Stop the service first."""
    actor_name, is_azure, settings = resolve_actor(by), is_azure_selected(data), load_common_settings(data)
    if is_tables_only and not is_azure:
        raise CommandError("--tables is for Azure's Table Storage. On a host, omit it.")
    if not is_azure:
        require_database(settings.data)
    with nullcontext() if is_azure else lock_directory(settings.data):
        if is_azure:
            async with open_store(data) as store:
                await store.maintenance.repair_damage()  # Table Storage may have been lost too.
        await _ensure_usable_key(data, should_discard_secrets=should_discard_secrets)
        if is_tables_only:
            await _restore_tables(data, as_json=as_json)
            return
        checkpoint_time = None if is_azure else await _read_checkpoint_time(data)
        async with open_services(data) as services:
            result = await accept_restored_store(
                services, actor_name, has_separate_intake=is_azure, checkpoint_time=checkpoint_time
            )
        if not is_azure:
            await _accept_host_database(data)
    print_results(len(result.in_doubt), result.in_doubt, "parked as in doubt", as_json=as_json)
    _print_clock_warnings(result.limits)
    _print_next_steps(result)


async def _read_checkpoint_time(data: Path | None) -> datetime | None:
    settings = load_common_settings(data)
    async with open_host_database(settings.data) as database:
        return find_last_checkpoint_time(settings, database)


async def _accept_host_database(data: Path | None) -> None:
    settings = load_common_settings(data)
    async with open_host_database(settings.data) as database, open_services(data) as services:
        revoked_hashes = list_revoked_hashes(settings, database)
        for key in await services.accounts.keys.list_keys():
            if key.hash in revoked_hashes and not key.revoked:
                await services.accounts.keys.revoke_key(key)
                print_stderr(f"The API key {key.id} was revoked after the backup, and is revoked again.")
        await accept_database(settings, database)
    print_stderr(_REPEAT_CHANGES_MESSAGE)


async def _restore_tables(data: Path | None, *, as_json: bool) -> None:
    async with open_services(data) as services:
        state = await TableRestore(services).restore_tables()
    if as_json:
        print_json({"documents": state.documents, "repaired": state.repaired, "unreadable": state.unreadable})
    else:
        print_line(f"Documents read: {state.documents:,}. Intake rows restored: {state.repaired:,}.")
    print_stderr(_REPEAT_CHANGES_MESSAGE)
    if state.unreadable:
        raise CommandError(f"The stream of {state.unreadable[0]} is damaged. Run `fiscalflow verify`.")
    print_stderr(
        "Start the app, and have senders resend what has no final status. See docs/how-to/restore-azure.md."
    )


async def _ensure_usable_key(data: Path | None, *, should_discard_secrets: bool) -> None:
    try:
        async with open_services(data) as services:
            await services.accounts.check_master_key()
        if should_discard_secrets:
            print_stderr("The master key decrypts this store's secrets, so none is discarded.")
        return
    except (MissingMasterKeyError, WrongMasterKeyError) as error:
        if not should_discard_secrets:
            raise CommandError(f"{error} If it is lost for good, add --discard-secrets.") from None
    async with open_store(data) as store:
        discarded_count = await discard_secrets(store)
    if not is_azure_selected(data):
        load_master_key(load_common_settings(data), create=True)
    async with open_services(data) as services:
        await services.accounts.check_master_key()
    print_stderr(
        f"Secrets discarded: {discarded_count:,}. Onboard each unit again under its old name,"
        " and add each account and webhook again. API keys still work."
    )


def _print_clock_warnings(limits: IssueTimeLimits) -> None:
    if limits.clock_lag > CLOCK_TOLERANCE:
        print_stderr(
            "This machine's clock seems slow: the authority or the stored data shows"
            f" {limits.actual_time:%Y-%m-%d %H:%M} UTC, and documents up to then are parked. Correct the"
            " clock. If it is right, run this command again when the authority is reachable."
        )
    for lead_key, lead in limits.leads.items():
        if lead > CLOCK_TOLERANCE:
            print_stderr(
                f"A sender of {lead_key} dates invoices up to {lead.total_seconds() / 60:,.0f} minutes ahead,"
                " so those that are dated up to that long after this moment are parked too."
            )


def _print_next_steps(result: RestoreResult) -> None:
    if result.lost_ids:
        print_stderr(f"The backup lacks {format_document_count(len(result.lost_ids))}. Have each sent again:")
    for id in result.lost_ids:
        print_stderr(f"  {id}")
    if result.retired_units:
        print_stderr("These units no longer sign, because their chains would fork. Give each a new chain:")
    for unit in result.retired_units:
        unit_arguments = shlex.join([unit.tenant, "--environment", unit.environment, "--name", unit.name])
        print_stderr(f"  fiscalflow unit onboard {unit_arguments} --seller FILE --otp N")
    print_stderr(
        "Senders may now resend: an invoice that was issued before this moment is parked as in doubt."
        " Settle those with `fiscalflow reconcile` or `fiscalflow decide`. See docs/how-to/restore-a-host.md."
    )
