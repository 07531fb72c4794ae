"""Tests `fiscalflow edge backup`, and runs the procedure in docs/how-to/restore-a-shop.md."""

import asyncio
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from edge_agent.storage.buffer import BUFFER_FILE
from fiscalflow.runtime.edge_buffer import open_existing_buffer
from tests.docs.support import extract_code
from tests.domain.russia.sales import build_sale_json
from tests.edge_agent.shop.harness import connect_pos
from tests.edge_agent.shop.test_commands import run_edge_command
from tests.edge_agent.shop.test_restore import build_sale_fields
from tests.support.processes import read_sandbox_tenant, start_process

DATA_DIRECTORY = Path("lib/fiscalflow-edge")


async def run_documented_commands(script):
    outputs = []
    for line in script.replace("/var/", "").strip().splitlines():
        exit_code, output = await run_edge_command(*shlex.split(line)[2:])
        assert exit_code == 0, output
        outputs.append(output)
    return outputs


async def post_sale(agent, key, amount):
    async with connect_pos(agent.url) as pos:
        response = await pos.post_sale(key, build_sale_json(**build_sale_fields(amount)))
        await pos.post("buffer/sync")
        return response.json


@pytest.mark.slow
async def test_the_documented_restore_signs_no_sale_twice():
    backup_script, restore_script, list_script, decision_script = extract_code(
        "how-to/restore-a-shop.md", "sh"
    )
    run_arguments = "edge", "run", "--sandbox", "--data", DATA_DIRECTORY, "--port", 0
    with start_process("serve", "--sandbox", port=0) as cloud:
        cloud_flags = "--cloud", cloud.url, "--key", read_sandbox_tenant(Path("data"))["edge_key"]
        with start_process(*run_arguments, *cloud_flags) as agent:
            await post_sale(agent, "in the backup", 5)
            await run_documented_commands(backup_script)
            uploaded = await post_sale(agent, "uploaded", 10)
            agent.kill()
        with start_process(*run_arguments) as agent:
            offline = await post_sale(agent, "offline", 20)
            agent.kill()

        await asyncio.to_thread(
            subprocess.run, ["sh", "-ec", restore_script.replace("/var/", "")], check=True
        )
        # The simulated register is stored in the data directory, and a real one would survive the restore.
        shutil.copytree(f"{DATA_DIRECTORY}.old/register", DATA_DIRECTORY / "register")
        with start_process(*run_arguments, *cloud_flags) as agent:
            assert await post_sale(agent, "uploaded", 10) == uploaded
            assert (await post_sale(agent, "offline", 20))["status"] == "buffered"
            assert offline["fiscal_doc"]["fiscal_sign"] in (await run_documented_commands(list_script))[0]
            await run_documented_commands(decision_script)
            assert (await post_sale(agent, "offline", 20))["fiscal_doc"] == offline["fiscal_doc"]
            new_doc = (await post_sale(agent, "new", 20))["fiscal_doc"]
    assert new_doc["fiscal_doc_number"] == offline["fiscal_doc"]["fiscal_doc_number"] + 1


async def test_a_backup_of_a_running_agent_is_complete_and_overwrites_nothing(shop, tmp_path):
    await shop.sign_sales(3)
    arguments = "backup", tmp_path / "copy", "--data", shop.directory
    assert "Receipts: 3" in (await run_edge_command(*arguments))[1]
    assert [(path.name, path.stat().st_mode & 0o777) for path in (tmp_path / "copy").iterdir()] == [
        (BUFFER_FILE, 0o600)
    ]
    assert "is not empty" in (await run_edge_command(*arguments))[1]


async def test_a_backup_that_replaces_a_killed_agents_file_ignores_its_wal(shop, tmp_path):
    await shop.sign_sales(3)
    await run_edge_command("backup", tmp_path / "copy", "--data", shop.directory)
    await shop.sign_sales(30)
    await shop.restart()
    await shop.sign_sale()
    shutil.copy(tmp_path / f"{BUFFER_FILE}-wal", tmp_path / "copy")
    async with open_existing_buffer(tmp_path / "copy") as buffer:
        assert (buffer.get_last_sequence(), buffer.database.read("PRAGMA integrity_check")) == (3, [("ok",)])


async def test_a_damaged_buffer_leaves_no_backup(tmp_path):
    (tmp_path / BUFFER_FILE).write_bytes(b"damaged" * 1000)
    exit_code, output = await run_edge_command("backup", tmp_path / "copy", "--data", tmp_path)
    assert (exit_code, "no backup was kept" in output, list((tmp_path / "copy").iterdir())) == (1, True, [])
