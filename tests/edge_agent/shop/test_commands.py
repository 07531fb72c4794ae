"""Tests the `fiscalflow edge` commands, including recovery from SIGKILL."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import aiohttp
import pytest
from typer.testing import CliRunner

from domain.errors import CommandError
from edge_agent.settings import EdgeSettings
from fiscalflow.cli import app
from fiscalflow.runtime.edge import serve_agent
from fiscalflow.runtime.runner import load_settings
from simulators.register import Fault, Model, RegisterFaultKind, RegisterSimulator, serve_tcp
from simulators.web_requests import WebRequestsSimulator
from simulators.web_requests.server import serve_web_requests
from tests.docs.support import extract_code
from tests.domain.russia.sales import TEA_ITEM, build_payments, build_sale_item, build_sale_json
from tests.edge_agent.shop.harness import CLOSE_RECEIPT_COMMAND, connect_pos, list_cloud_receipts, wait_until
from tests.edge_agent.shop.test_signing import create_sale_needing_operator
from tests.edge_agent.shop.test_sync import build_corruption_fault
from tests.support.paths import PROJECT_ROOT
from tests.support.processes import start_process

pytestmark = pytest.mark.slow


@asynccontextmanager
async def start_agent(*arguments, **settings):
    """Yield a POS client and the agent process, which is stopped with SIGKILL on exit."""
    process_context = start_process("edge", "run", "--port", 0, *arguments, **settings)
    process = await asyncio.to_thread(process_context.__enter__)
    try:
        async with connect_pos(process.url) as client:
            yield client, process
    finally:
        process_context.__exit__(None, None, None)


async def run_edge_command(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, app, ["edge", *map(str, arguments)])
    return result.exit_code, result.output


async def test_a_kill_around_the_close_or_under_load_loses_and_duplicates_no_sale(harness):
    register, sale = (
        RegisterSimulator(Model(first_document=50)),
        build_sale_json(items=[build_sale_item(99)], payments=build_payments(card=99)),
    )
    key_counter, sent_keys, receipt_ids_by_key = count(), set(), {}

    async def post_sales(client):
        with suppress(aiohttp.ClientError):
            while True:
                sent_keys.add(key := f"load-{next(key_counter)}")
                receipt_ids_by_key[key] = (await client.post_sale(key, sale, Prefer="respond-async"))[
                    "receipt_id"
                ]

    async with serve_tcp(register) as address:
        shop_flags = ("--register-port", address, "--cloud", harness.url, "--key", await harness.add_device())
        settings = {"edge_tax_system": "osn", "edge_sync_seconds": 0.02, "edge_watch_seconds": 0.2}
        previous_key = "first"
        for number, fault_kind in ((52, RegisterFaultKind.REQUEST_LOST), (53, RegisterFaultKind.ANSWER_LOST)):
            async with start_agent(*shop_flags, **settings) as (client, process):
                assert (await client.post_sale(previous_key, sale))["fiscal_doc"][
                    "fiscal_doc_number"
                ] == number
                register.faults.append(Fault(fault_kind, CLOSE_RECEIPT_COMMAND, seconds=30))
                await client.post_sale(previous_key := fault_kind.value, sale, Prefer="respond-async")
                await wait_until(lambda: not register.faults)
            register.machine.advance(30)
        assert [receipt.number for receipt in register.receipts] == [52, 53, 54]

        async with start_agent(*shop_flags, **settings) as (client, process):
            assert (await client.post_sale(previous_key, sale))["fiscal_doc"]["fiscal_doc_number"] == 54
            load_tasks = asyncio.gather(*(post_sales(client) for _ in range(4)))
            await wait_until(lambda: len(receipt_ids_by_key) >= 30)
            process.kill()
            await load_tasks

        async with start_agent(*shop_flags, **settings) as (client, process):
            for id in receipt_ids_by_key.values():
                assert (await client.get(f"/v1/kkt/receipt/{id}")).status == 200
            for key in sent_keys - receipt_ids_by_key.keys():
                await client.post_sale(key, sale, Prefer="respond-async")
            await client.poll_until("/v1/kkt/buffer/status", lambda s: s["unsigned"] == s["pending"] == 0)

    uploaded_numbers = sorted(
        r["fiscal_doc"]["fiscal_doc_number"] for r in (await list_cloud_receipts(harness)).values()
    )
    assert (
        uploaded_numbers
        == [receipt.number for receipt in register.receipts]
        == list(range(52, 55 + len(sent_keys)))
    )


async def test_the_sandbox_needs_no_settings_persists_and_never_shares_a_real_buffer():
    sandbox, real = EdgeSettings(port=0), EdgeSettings(port=0, register_port="no-such-port")
    for number in (3, 4):
        async with serve_agent(sandbox, sandbox=True) as url, connect_pos(url) as client:
            assert (await client.post_sale(str(number)))["fiscal_doc"]["fiscal_doc_number"] == number
            assert "Another agent is using" in (await run_edge_command("run", "--sandbox"))[1]
    async with serve_agent(real.model_copy(update={"data": Path("shop")})):
        pass

    assert "holds a sandbox" in (await run_edge_command("run", "--register-port", "no-such-port"))[1]
    assert "holds a real shop" in (await run_edge_command("run", "--sandbox", "--data", "shop"))[1]


@pytest.mark.parametrize(
    ("arguments", "settings_text", "expected_message"),
    [
        ([], "", "Nothing would sign"),
        ([], 'signer = "cloud"', "needs --cloud"),
        (["--register-port", "COM3"], 'signer = "cloud"', "one signer"),
        (["--sandbox", "--register-port", "COM3"], "", "never uses a real register"),
        (["--sandbox", "--host", "0.0.0.0"], "", "Set a token"),
        (["--sandbox", "--cloud", "http://127.0.0.1:1"], "", "Give both"),
        (["--register-port", "rfc2217://nowhere"], "", "serial port or socket://"),
        (["--sandbox"], 'token = "secret"', "token"),
        (["--sandbox"], 'allowed_origins = ["*"]', "name each origin"),
        (["--sandbox"], 'time_zone = "Moscow"', "time_zone"),
        (["--sandbox"], 'cloud = "fiscal.example.com"', "such as https://"),
        ([], "[driver]\nffd = 1.05", "Nothing would sign"),
        (["--sandbox"], "vat_rate = 22", "vat_rate"),
        (["--sandbox"], "port =", "cannot be read"),
    ],
)
async def test_the_agent_refuses_to_start_with_unsafe_settings(arguments, settings_text, expected_message):
    Path("fiscalflow-edge.toml").write_text(settings_text)
    exit_code, output = await run_edge_command("run", *arguments)
    assert (exit_code, expected_message in output, "secret" in output) == (1, True, False)


async def test_the_manuals_settings_work_as_notepad_saves_them(monkeypatch):
    settings_text = extract_code("how-to/set-up-a-shop.md", "toml")[0]
    Path("fiscalflow-edge.toml").write_text(settings_text, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv(
        "FISCALFLOW_EDGE_ALLOWED_ORIGINS", "https://POS.example.com:443/, http://localhost:8069"
    )
    settings = load_settings(EdgeSettings, {"port": 0}).model_copy(update={"cloud": None, "key": None})
    assert settings.allowed_origins == ("https://pos.example.com", "http://localhost:8069")

    async with serve_tcp(RegisterSimulator()) as address:
        settings.register_port = address
        async with serve_agent(settings) as url, connect_pos(url) as client:
            response = await client.post_sale(sale=build_sale_json(items=[TEA_ITEM | {"vat_rate": None}]))
            record = await client.get(f"/v1/kkt/receipt/{response['receipt_id']}")
    assert (record["status"], record["sold_at"][-6:]) == ("printed", "+03:00")


async def test_dead_letters_are_listed_retried_and_resolved_beside_a_running_agent(open_shop, harness):
    shop = await open_shop(harness, max_attempts=1, sync_seconds=0.02)
    ids, data_flags = [], ("--data", shop.directory)
    for sequence in (1, 2, 3):
        shop.transport.fault = build_corruption_fault(sequence)
        ids.append((await shop.sign_sale())["receipt_id"])
        await shop.run_sync()
    shop.transport.fault = None

    async with shop.serve_api():
        lines = (await run_edge_command("dlq", "list", *data_flags))[1].splitlines()
        assert [(text.split()[0], "reason=max_retries" in text) for text in lines] == [
            (id, True) for id in ids
        ]
        assert (await run_edge_command("dlq", "retry", ids[0], *data_flags))[0] == 0
        assert (await run_edge_command("dlq", "resolve", ids[1], "--note", "entered by hand", *data_flags))[
            0
        ] == 0
        assert await run_edge_command("dlq", "retry", "--all", *data_flags) == (
            0,
            "Queued for upload again: 1\n",
        )
        await wait_until(lambda: shop.buffer_status["synced"] == 2)

    assert (await list_cloud_receipts(harness)).keys() == {ids[0], ids[2]}
    assert (shop.list_event_types(ids[1])[-1], shop.alerts) == ("receipt_resolved", {})
    assert "is empty" in (await run_edge_command("dlq", "list", *data_flags))[1]
    assert "not in the dead-letter queue" in (await run_edge_command("dlq", "retry", ids[0], *data_flags))[1]
    assert "no buffer" in (await run_edge_command("dlq", "list"))[1]


async def test_a_sale_in_doubt_is_settled_from_the_command_line(shop):
    id, data_flags = (
        await create_sale_needing_operator(shop, RegisterFaultKind.POWER_CUT_AFTER),
        ("--data", shop.directory),
    )
    await shop.enqueue_sale()
    in_doubt_line, queued_line = (await run_edge_command("sales", "list", *data_flags))[1].splitlines()
    assert in_doubt_line.startswith(id)
    assert "sale 240.00  in_doubt" in in_doubt_line

    document_flags = ("--number", 4, "--sign", 77, "--time", "02.01.27 12:30", "--note", "at the OFD")
    assert (await run_edge_command("sales", "signed", id, *document_flags, *data_flags))[0] == 0
    assert (
        "not in doubt" in (await run_edge_command("sales", "unsigned", id, "--note", "late", *data_flags))[1]
    )
    assert (
        await run_edge_command(
            "sales", "dismiss", queued_line.split()[0], "--note", "rung twice", *data_flags
        )
    )[0] == 0
    await shop.agent.signing_worker.run_cycle()
    assert (shop.get_receipt(id)["fiscal_doc"].qr_code_data[:15], shop.document_numbers) == (
        "t=20270102T1230",
        [3, 4, 5],
    )


async def test_a_newer_buffer_is_refused(shop):
    await shop.database.execute("PRAGMA user_version = 99")
    with pytest.raises(CommandError, match="Upgrade"):
        await shop.restart()


def test_the_agent_loads_none_of_the_clouds_libraries():
    script = "import sys, fiscalflow.cli, fiscalflow.runtime.edge; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    forbidden_modules = (
        "lxml",
        "azure",
        "cryptography",
        "domain.zatca.signing",
        "fiscalflow.runtime.host",
        "simulators",
    )
    assert [name for name in process.stdout.split() if name.startswith(forbidden_modules)] == []


async def test_two_agents_cannot_use_one_atol_register(tmp_path):
    async with serve_web_requests(WebRequestsSimulator()) as url:
        first, second = (
            EdgeSettings(data=tmp_path / name, port=0, register_driver="atol", register_url=address)
            for name, address in (("first", url), ("second", f"{url}/api/v2/requests"))
        )
        async with serve_agent(first):
            with pytest.raises(CommandError, match="Another agent is using the register"):
                await serve_agent(second).__aenter__()


def test_the_template_unit_differs_from_the_single_one_only_in_names_and_paths():
    single, template = (
        (PROJECT_ROOT / "infra" / name).read_text().splitlines()
        for name in ("fiscalflow-edge.service", "fiscalflow-edge@.service")
    )
    differences = [line for line, other in zip(template[1:], single[1:], strict=True) if line != other]
    assert [line.partition("=")[0] for line in differences if "%i" in line] == [
        "Description",
        "Environment",
        "ExecStart",
        "StateDirectory",
    ]
    assert len(differences) == 4


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info < (3, 15), reason="Needs lazy imports")
def test_an_agent_with_a_cloud_loads_no_http_client_library():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cloud_flags = "--cloud", f"http://127.0.0.1:{listener.getsockname()[1]}", "--key", "unused"
        with start_process("edge", "run", "--sandbox", "--port", 0, *cloud_flags) as agent:
            listener.settimeout(30)
            listener.accept()[0].close()
            mappings = Path(f"/proc/{agent.pid}/maps").read_text()
    assert ("pydantic_core" in mappings, "pyreqwest" in mappings) == (True, False)
