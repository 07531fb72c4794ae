"""Table Storage records which Cosmos DB account it belongs with. Azure restores only into a new account."""

from domain.errors import CommandError
from handlers.ports import KeyValueStore
from services.records import update_record

_RECORD = ("store", "cosmos-account")


async def reject_other_account(records: KeyValueStore, account: str) -> None:
    """Raise CommandError if another account is recorded. Record `account` if none is."""

    def adopt_account(record: bytes | None) -> bytes:
        if record and record.decode() != account:
            raise CommandError(
                f"Cosmos DB is now {account}, and was {record.decode()}, so it may lack documents that were"
                " sent. Run `fiscalflow restored`: see docs/how-to/restore-azure.md."
            )
        return account.encode()

    await update_record(records, *_RECORD, adopt_account)


async def clear_account(records: KeyValueStore) -> None:
    """Let the next instance adopt its account."""
    await records.put_record(*_RECORD, b"")
