"""Seeded fuzz tests of the driver's and the simulator's parsers."""

import random
from contextlib import suppress

import pytest

from edge_agent.register import Postponed
from edge_agent.register.shtrih import commands, responses
from edge_agent.register.shtrih.commands import CommandCode
from edge_agent.register.shtrih.framing import ACK, ENQ, NAK, LinkSignal, encode_frame, parse_token
from simulators.register.receipts import FirmwareError, parse_tlv
from tests.edge_agent.register.harness import RegisterHarness
from tests.edge_agent.register.test_golden_frames import EXCHANGES


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(3)):
        index = rng.randrange(len(data) + 1)
        data[index : index + rng.randrange(2)] = rng.randbytes(rng.choice([0, 1, 1, 3]))
    return bytes(data)


def test_frames_are_reassembled_from_chunks_of_any_size():
    rng = random.Random(1)
    for _ in range(500):
        bodies = [rng.randbytes(rng.randint(1, 255)) for _ in range(3)]
        stream = b"".join(b"\xff" * rng.randrange(3) + ACK + encode_frame(body) for body in bodies)
        tokens, received = [], b""
        while stream or received:
            size = rng.randint(1, 60)
            token, received = parse_token(received + stream[:size])
            stream = stream[size:]
            tokens += [] if token is None else [token]
        assert tokens == [token for body in bodies for token in (LinkSignal.ACK, body)]


def test_only_an_intact_frame_is_parsed():
    rng = random.Random(2)
    parsed_count = 0
    for _ in range(5000):
        received = mutate_bytes(rng, encode_frame(rng.randbytes(rng.randint(1, 12))))
        token, rest = parse_token(received)
        assert received.endswith(rest)
        if isinstance(token, bytes):
            parsed_count += 1
            assert received.lstrip(b"\xff") == encode_frame(token) + rest
    assert 1000 < parsed_count < 4000


@pytest.mark.parametrize(
    "parser",
    [
        responses.parse_state,
        responses.parse_clock,
        responses.parse_drive_status,
        responses.parse_drive_expiry,
        responses.parse_registration,
        responses.parse_document,
        responses.parse_close_result,
        responses.parse_subtotal,
        responses.parse_shift_counters,
        responses.parse_ofd_queue,
    ],
)
def test_a_response_is_parsed_or_raises_value_error(parser):
    rng, results = random.Random(3), []
    for _ in range(1000):
        data = bytes(rng.randrange(rng.choice([6, 13, 256])) for _ in range(rng.randrange(60)))
        with suppress(ValueError):
            results.append(parser(data))
    assert 0 < len(results) < 1000


def test_tags_round_trip_or_are_rejected():
    rng, rejected_count = random.Random(4), 0
    for _ in range(3000):
        tags = [(rng.randrange(2**16), rng.randbytes(rng.randrange(9))) for _ in range(3)]
        data = b"".join(commands.build_receipt_tag(*tag).data for tag in tags)
        assert parse_tlv(data) == tags
        data = mutate_bytes(rng, data)
        try:
            assert b"".join(commands.build_receipt_tag(*tag).data for tag in parse_tlv(data)) == data
        except FirmwareError:
            rejected_count += 1
    assert rejected_count > 500


async def test_the_simulator_responds_to_any_frame_and_still_signs():
    rng, harness = random.Random(5), RegisterHarness()
    bodies = [command.encode_body(30) for command, _ in EXCHANGES.values()] + [
        code.wire_bytes + bytes(8) for code in CommandCode
    ]
    for _ in range(5000):
        body = mutate_bytes(rng, rng.choice(bodies)) or b"\xff"
        response, rest = parse_token(harness.simulator.receive(encode_frame(body) + ACK).removeprefix(ACK))
        assert (response[0], rest) == (body[0], b"")
        harness.simulator.receive(rng.randbytes(rng.randrange(8)))
        harness.advance_time(seconds=1)
    harness.simulator.receive(ACK)
    assert harness.simulator.receive(ENQ) == NAK
    await harness.sign_sale()


@pytest.mark.parametrize(
    "noise", [b"\xff", b"\x02", b"\x06", b"\x15", b"$GPGGA,", ACK + encode_frame(b"\x10\x00")]
)
async def test_endless_noise_on_the_port_postpones_the_sale(noise):
    async def return_noise(data, timeout_s):
        return noise

    harness = RegisterHarness()
    harness.port.transfer = return_noise
    assert isinstance(await harness.try_sign(), Postponed)
