"""Dumps a store to text samples and loads it back, using only SQLite and the Azure SDKs."""

import json
import sqlite3
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager, closing
from datetime import datetime
from hashlib import sha256
from pathlib import Path

from azure.cosmos.aio import CosmosClient

from domain.workflow.events import encode_commit

SAMPLES_DIRECTORY = Path(__file__).with_name("samples")
SAMPLE_VERSIONS = (1, 2)
LATEST_VERSION = SAMPLE_VERSIONS[-1]
"""Samples are written only for this version."""


def get_sample_path(name, version):
    return SAMPLES_DIRECTORY / str(version) / name


def read_sample(name, version=1):
    return json.loads(get_sample_path(name, version).read_bytes())


def write_sample(name, content):
    text = json.dumps(content, ensure_ascii=False, indent=1)
    get_sample_path(name, LATEST_VERSION).write_bytes(f"{text}\n".encode())


def dump_sqlite(path, name):
    """Write the database at `path` as SQL to the sample `name`.

    Unlike `.dump`, this keeps JSON blobs readable. Triggers come last, so that they do not fire on load.
    """
    with closing(sqlite3.connect(path)) as database:
        lines = [f"PRAGMA user_version = {database.execute('PRAGMA user_version').fetchone()[0]}"]
        schema = (
            "SELECT type, name, sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY type != 'table', rowid"
        )
        table_types = dict(database.execute("SELECT name, type FROM pragma_table_list"))
        # Creating a virtual table also creates its shadow tables, which hold its rows, and fills some.
        for _, table, sql in sorted(
            database.execute(schema), key=lambda row: table_types.get(row[1]) != "virtual"
        ):
            lines.append(f"DELETE FROM {table}" if table_types.get(table) == "shadow" else sql)
            has_rows = table_types.get(table) in ("table", "shadow")
            for row in database.execute(f"SELECT * FROM {table}") if has_rows else ():
                lines.append(
                    f"INSERT INTO {table} VALUES "
                    f"({', '.join(_format_sql_literal(database, value) for value in row)})"
                )
    get_sample_path(name, LATEST_VERSION).write_bytes("".join(f"{line};\n" for line in lines).encode())


def _format_sql_literal(database, value):
    if isinstance(value, bytes) and value.startswith((b'{"', b"[{", b"gAAAA")):
        return f"CAST({_format_sql_literal(database, value.decode())} AS BLOB)"
    return database.execute("SELECT quote(?)", (value,)).fetchone()[0]


def load_sqlite_sample(name, path, extra_sql="", version=1):
    script = get_sample_path(name, version).read_text("utf-8")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"BEGIN; {script} {extra_sql}; COMMIT")
    return path


@asynccontextmanager
async def _open_cosmos_database(settings):
    key = settings.cosmos_key.get_secret_value()
    async with CosmosClient(settings.cosmos_url, key, enable_endpoint_discovery=False) as client:
        yield client.get_database_client(settings.cosmos_database)


async def dump_azure(emulators, settings):
    def encode_column(value):
        if isinstance(value, datetime):
            return {"time": value.isoformat()}
        return _encode_bytes(value) if isinstance(value, bytes) else value

    tables = {
        table: [
            {name: encode_column(value) for name, value in row.items()}
            for row in emulators.tables.get_table_client(table).list_entities()
        ]
        for table in ("intake", "records")
    }
    write_sample("tables.json", tables)
    bodies = emulators.blobs.get_container_client("bodies")
    write_sample(
        "blobs.json",
        {name: _encode_bytes(bodies.download_blob(name).read()) for name in bodies.list_blob_names()},
    )
    async with _open_cosmos_database(settings) as database:
        containers = {
            container: [
                {name: value for name, value in item.items() if not name.startswith("_")}
                async for item in database.get_container_client(container).read_all_items()
            ]
            for container in ("streams", "chains", "projections")
        }
    write_sample("cosmos.json", containers)


def _encode_bytes(value):
    try:
        return {"bytes": value.decode()}
    except UnicodeDecodeError:
        return {"base64": b64encode(value).decode()}


def _decode_value(value):
    match value:
        case {"time": time}:
            return datetime.fromisoformat(time)
        case {"bytes": text}:
            return text.encode()
        case {"base64": text}:
            return b64decode(text)
    return value


async def load_azure_sample(emulators, settings, row_changes=None, item_changes=None, version=1):
    for table, rows in read_sample("tables.json", version).items():
        for row in rows:
            columns = {name: _decode_value(value) for name, value in row.items()}
            emulators.tables.get_table_client(table).create_entity(columns | (row_changes or {}))
    for name, body in read_sample("blobs.json", version).items():
        emulators.blobs.get_container_client("bodies").upload_blob(name, _decode_value(body))
    async with _open_cosmos_database(settings) as database:
        for container, items in read_sample("cosmos.json", version).items():
            for item in items:
                await database.get_container_client(container).create_item(item | (item_changes or {}))


async def compute_stream_digests(store):
    """Return the SHA-256 of each stream's events, by document."""
    return {
        id: sha256(b"".join(map(encode_commit, await store.streams.load_commits(id)))).hexdigest()
        for id in await store.streams.list_ids("", 100)
    }
