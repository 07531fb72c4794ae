"""Tests of the codec and the simulator against frames captured from real registers."""

import json
from datetime import datetime

import pytest

from edge_agent.register.shtrih import commands, responses
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.framing import ACK, encode_frame, parse_token
from edge_agent.register.shtrih.responses import CloseResult, DriveStatus, RegisterState
from tests.edge_agent.register.harness import RegisterHarness
from tests.support.shared_data import require_shared_path

PAYMENTS = [10000, 100, *range(500, 1600, 100), 200, 300, 400]
TAXES = list(range(100, 1300, 100))
TEXT = "Строка для печати"
SHORT_STATUS, DRIVE_STATUS = (
    RegisterCommand(CommandCode.SHORT_STATUS),
    RegisterCommand(CommandCode.DRIVE_STATUS),
)
OPEN_REFUND = commands.build_open_receipt(is_refund=True)
ITEM = commands.build_item(
    operation=2,
    quantity=1_000_000,
    price=10000,
    total=10000,
    vat=1000,
    vat_byte=0xCB,
    method=1,
    payment_object=33,
    name="Товар",
)
PARSERS = {
    CommandCode.SHORT_STATUS: responses.parse_state,
    CommandCode.LONG_STATUS: responses.parse_clock,
    CommandCode.DRIVE_STATUS: responses.parse_drive_status,
    CommandCode.CLOSE: responses.parse_close_result,
    CommandCode.CLOSE_10_TAXES: responses.parse_close_result,
}
PASSWORDS = {"cancel": 1, "wrong_password": 31}
# Capture name: (command, expected error code or parsed response).
EXCHANGES = {
    "long_status": (RegisterCommand(CommandCode.LONG_STATUS), datetime.fromisoformat("2026-01-15T16:07:40")),
    "status_shift_closed": (SHORT_STATUS, RegisterState(4, 0, 0)),
    "status_printing": (SHORT_STATUS, RegisterState(2, 5, 0)),
    "status_ready": (SHORT_STATUS, RegisterState(2, 0, 0)),
    "status_open_one_item": (SHORT_STATUS, RegisterState(8, 0, 1)),
    "status_after_close": (SHORT_STATUS, RegisterState(8, 5, 2)),
    "open_shift": (RegisterCommand(CommandCode.OPEN_SHIFT), b"\x1e"),
    "open_refund": (OPEN_REFUND, b"\x1e"),
    "open_twice": (OPEN_REFUND, 0x73),
    "item_vat22": (ITEM, b""),
    "item_tlv": (commands.build_item_tag(1293, (1).to_bytes(8, "little")), b""),
    "tlv_date": (commands.build_receipt_tag(1178, (1525996800).to_bytes(4, "little")), b""),
    "tlv_refused": (RegisterCommand(CommandCode.RECEIPT_TAG), 0x33),
    "close_v2_refused": (commands.build_close(CommandCode.CLOSE, PAYMENTS, TAXES, 1, TEXT), 0x4D),
    "close_v2_ok": (
        commands.build_close(CommandCode.CLOSE, [0, 0, 0, 10000] + [0] * 12, [0] * 12, 4),
        CloseResult(0, 17884, 289979573),
    ),
    "close_v3_ok": (
        commands.build_close(CommandCode.CLOSE_10_TAXES, PAYMENTS, TAXES, 1, TEXT),
        CloseResult(2000, 208, 3036691945),
    ),
    "close_v4_refused": (commands.build_close(CommandCode.CLOSE_12_TAXES, PAYMENTS, TAXES, 1, TEXT), 0x4D),
    "close_too_short": (RegisterCommand(CommandCode.CLOSE), 0x7E),
    "fn_status": (DRIVE_STATUS, DriveStatus(True, False, True, 8, "9999078900006689", 149)),
    "fn_status_after": (DRIVE_STATUS, DriveStatus(True, False, True, 8, "9999078900006689", 150)),
    "fn_status_real": (DRIVE_STATUS, DriveStatus(True, False, True, 0, "9281000100007442", 11840)),
    "fn_status_receipt_open": (DRIVE_STATUS, DriveStatus(True, True, True, 8, "9999078902000273", 16)),
    "wrong_password": (DRIVE_STATUS, 0x4F),
    "cancel": (RegisterCommand(CommandCode.CANCEL_RECEIPT), b"\x01"),
    "z_when_closed": (RegisterCommand(CommandCode.Z_REPORT), 0x73),
    "busy_printing": (RegisterCommand(CommandCode.X_REPORT), 0x50),
}


@pytest.fixture(scope="module")
def golden_frames():
    captures = json.loads(require_shared_path("data/russia/shtrih-golden-frames.json").read_bytes())
    return {
        capture["id"]: (bytes.fromhex(capture["request"] or ""), bytes.fromhex(capture["response"]))
        for capture in captures
    }


def test_every_capture_of_a_command_that_the_driver_sends_is_covered(golden_frames):
    driver_codes = tuple(code.wire_bytes for code in CommandCode)
    assert {
        name for name, (_, response) in golden_frames.items() if response[2:].startswith(driver_codes)
    } == set(EXCHANGES)


@pytest.mark.parametrize("name", EXCHANGES)
def test_the_codec_reproduces_a_capture(golden_frames, name):
    request, response = golden_frames[name]
    command, expected = EXCHANGES[name]
    # In the capture "close_too_short", the host omitted the password too.
    body = (
        command.code.wire_bytes if name == "close_too_short" else command.encode_body(PASSWORDS.get(name, 30))
    )
    if request:
        assert encode_frame(body) == request
    response_body, rest = parse_token(response)
    assert (encode_frame(response_body), rest) == (response, b"")
    error, data = responses.split_response(command.code, response_body)
    assert (error or PARSERS.get(command.code, bytes)(data)) == expected


def test_the_simulator_reproduces_the_responses_of_a_captured_session(golden_frames):
    simulator = RegisterHarness(first_document=206).simulator
    session = ["z_when_closed", "wrong_password", "open_shift", "open_refund", "item_vat22", "item_tlv"]
    session += ["close_too_short", "close_v2_refused", "close_v4_refused", "open_twice", "item_vat22"]
    for name in session:
        request, response = golden_frames[name]
        assert simulator.receive(request + ACK) == ACK + response, name
    request, response = golden_frames["close_v3_ok"]
    sign_and_checksum = 5
    assert simulator.receive(request)[1:-sign_and_checksum] == response[:-sign_and_checksum]
