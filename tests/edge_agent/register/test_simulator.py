"""Tests of the register simulator's link layer, firmware options and journal."""

import pytest

from edge_agent.register.shtrih import commands
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.framing import ACK, ENQ, NAK, encode_frame
from simulators.register import RegisterFaultKind
from tests.domain.russia.sales import build_payments, build_resolved_sale, build_sale_item
from tests.edge_agent.register.harness import RegisterHarness
from tests.edge_agent.register.test_golden_frames import ITEM


def test_a_resent_frame_is_executed_twice():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.REPLY_LOST, CommandCode.ITEM)
    for command in (RegisterCommand(CommandCode.OPEN_SHIFT), ITEM, ITEM):
        harness.simulator.receive(encode_frame(command.encode_body(30)))
    assert len(harness.machine.receipt.lines) == 2


def test_a_response_is_repeated_on_enq_until_it_is_acknowledged():
    simulator = RegisterHarness().simulator
    request = encode_frame(commands.build_find_document(1).encode_body(30))
    output = b"".join(simulator.receive(bytes([byte])) for byte in request)
    assert output.startswith(ACK + b"\x02")
    assert [simulator.receive(byte) for byte in (NAK, ENQ, ACK, ENQ)] == [b"", output, b"", NAK]
    assert simulator.receive(request[:-1] + b"\x00") == NAK


@pytest.mark.parametrize(
    ("model", "rate", "expected_rate"),
    [({"replaces_vat_20": True}, 20, "22"), ({"new_vat_rates": "signed_as_no_vat"}, 22, "none")],
)
async def test_firmware_alters_a_rate_for_a_host_that_does_not_check(model, rate, expected_rate):
    harness = RegisterHarness({"check_vat_tables": False}, **model)
    await harness.sign_sale(
        build_resolved_sale(items=[build_sale_item(1, vat_rate=rate)], payments=build_payments(card=1))
    )
    assert harness.simulator.receipts[0].lines[0].vat_rate == expected_rate


async def test_the_ofd_gets_each_document_in_order_once_it_acknowledges():
    received, online_flag = [], []

    def deliver_document(document):
        received.extend([document.number] if online_flag else [])
        return bool(online_flag)

    harness = RegisterHarness(deliver=deliver_document)
    await harness.sign_sale()
    assert (await harness.register.status()).unsent_count == 3
    online_flag.append(True)
    await harness.sign_sale()
    assert (received, (await harness.register.status()).unsent_count) == ([1, 2, 3, 4], 0)


async def test_the_journal_survives_a_torn_write(tmp_path):
    harness = RegisterHarness(directory=tmp_path)
    harness.machine.advance(3600)
    await harness.sign_sale()
    (journal,) = tmp_path.iterdir()
    with journal.open("ab") as file:
        file.write(b'{"type":"Docu')
    reopened = RegisterHarness(directory=tmp_path)
    assert reopened.simulator.documents == harness.simulator.documents
    doc = await reopened.sign_sale()
    assert (doc.shift_number, doc.receipt_number, doc.fiscal_datetime.hour) == (1, 2, 10)
    assert RegisterHarness(directory=tmp_path).document_numbers == [3, 4]


def test_a_newer_journal_version_is_rejected(tmp_path):
    (tmp_path / "fiscal-memory.jsonl").write_text('{"version":2}\n')
    with pytest.raises(ValueError, match="version 2"):
        RegisterHarness(directory=tmp_path)
