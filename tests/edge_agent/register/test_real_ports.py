"""Tests of the driver through pyserial, real sockets, pseudo-terminals and processes."""

import asyncio
import sys
from types import SimpleNamespace

import pytest
import serial

from edge_agent.register import Cause, InDoubt, PortInUse, Register, SerialPort, Signed
from simulators.register import Fault, RegisterFaultKind, RegisterSimulator, serve_pty, serve_tcp
from tests.edge_agent.register.harness import CLOSE_COMMAND, TEA_SALE, RegisterHarness
from tests.support.paths import PROJECT_ROOT
from tests.support.shared_data import skip_or_fail

needs_pty = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")

SERVE_UNTIL_SIGNED = """
import asyncio, pathlib, sys
from simulators.register import Fault, RegisterFaultKind, RegisterSimulator, serve_tcp

async def main():
    simulator = RegisterSimulator(directory=pathlib.Path(sys.argv[1]))
    simulator.faults.append(Fault(RegisterFaultKind.SLOW, 0xFF45, seconds=60))
    async with serve_tcp(simulator) as address:
        print(address, flush=True)
        while not simulator.receipts:
            await asyncio.sleep(0.01)
        print("signed", flush=True)
        await asyncio.sleep(60)

asyncio.run(main())
"""


class IntentRecorder(list):
    async def __call__(self, intent):
        self.append(intent)


@pytest.mark.parametrize("serve", [serve_tcp, pytest.param(serve_pty, marks=needs_pty)])
async def test_signing_through_pyserial(serve):
    simulator = RegisterSimulator()
    simulator.faults += [
        Fault(RegisterFaultKind.SLOW, 0xE0, seconds=0.1),
        Fault(RegisterFaultKind.ANSWER_DAMAGED, CLOSE_COMMAND),
    ]
    async with serve(simulator) as address, SerialPort(address) as port:
        register = Register(port)
        docs = [(await register.sign(TEA_SALE, IntentRecorder())).doc for _ in range(3)]
        assert abs((await register.status()).clock_drift_s) < 5
        assert (await register.z_report()).receipts == 3
    assert [doc.fiscal_sign for doc in docs] == [str(receipt.sign) for receipt in simulator.receipts]


async def test_a_register_killed_while_signing_is_queried_on_a_new_connection(tmp_path):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", SERVE_UNTIL_SIGNED, tmp_path),
        stdout=asyncio.subprocess.PIPE,
        cwd=PROJECT_ROOT,
    )
    try:
        address = (await process.stdout.readline()).decode().strip()
        async with SerialPort(address) as port:
            register, intents = Register(port), IntentRecorder()
            sign_task = asyncio.create_task(register.sign(TEA_SALE, intents))
            await process.stdout.readline()
            process.kill()
            await process.wait()
            outcome = await sign_task
            assert (type(outcome), outcome.cause) == (InDoubt, Cause.LINK)
            restarted = RegisterSimulator(directory=tmp_path)
            async with serve_tcp(restarted, int(address.rpartition(":")[2])):
                assert isinstance(await register.sign(TEA_SALE, intents, intents[-1]), Signed)
        assert (len(restarted.receipts), restarted.executed[CLOSE_COMMAND]) == (1, 0)
    finally:
        if process.returncode is None:
            process.kill()


@needs_pty
async def test_a_cancelled_call_is_recovered_like_a_crash():
    simulator, intents = RegisterSimulator(), IntentRecorder()
    simulator.faults.append(Fault(RegisterFaultKind.SLOW, CLOSE_COMMAND, seconds=0.2))
    async with serve_pty(simulator) as path, SerialPort(path) as port:
        register = Register(port)
        sign_task = asyncio.create_task(register.sign(TEA_SALE, intents))
        while not simulator.receipts:
            await asyncio.sleep(0.01)
        sign_task.cancel()
        assert isinstance(await register.sign(TEA_SALE, intents, intents[-1]), Signed)
    assert len(simulator.receipts) == 1


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
async def test_a_port_has_one_owner(tmp_path, monkeypatch, platform):
    monkeypatch.setattr("edge_agent.register.port.sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    address = str(tmp_path / "unplugged")
    async with SerialPort(address) as port:
        with pytest.raises(PortInUse, match="Another agent"):
            SerialPort(address)
        assert (await Register(port).sign(TEA_SALE, IntentRecorder())).cause is Cause.LINK
    await SerialPort(address).close()
    assert platform != "linux" or list(tmp_path.iterdir()) == []


@needs_pty
async def test_a_serial_device_is_locked_against_other_programs_too():
    async with serve_pty(RegisterSimulator()) as path, SerialPort(path) as port:
        with serial.Serial(path, exclusive=True):
            assert "exclusively lock" in (await Register(port).sign(TEA_SALE, IntentRecorder())).message


@pytest.mark.parametrize("address", ["socket://127.0.0.1", "socket://127.0.0.1:x", "http://127.0.0.1:7778"])
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(ValueError, match="socket://HOST:PORT"):
        SerialPort(address)


@needs_pty
async def test_pyshtrih_reads_the_simulators_status():
    try:
        import pyshtrih
    except ModuleNotFoundError:
        skip_or_fail("needs pyshtrih")

    def read_status_fields(path):
        device = pyshtrih.ShtrihM01F(path, 115200)
        device.connect()
        try:
            calls = (device.state, device.full_state, device.fs_state, device.fs_expiration_time)
            calls += (device.fs_info_exchange, device.fs_shift_params)
            return {name: value for call in calls for name, value in call().params.items()}
        finally:
            device.disconnect()

    harness = RegisterHarness()
    harness.machine.ofd_online = False
    await harness.sign_sale()
    async with serve_pty(harness.simulator) as path:
        fields = await asyncio.to_thread(read_status_fields, path)
    assert (fields["Режим ФР"].num, fields["Подрежим ФР"].num) == (2, 0)
    assert (str(fields["Дата"]), str(fields["Время"])) == ("2027-01-02", "09:00:00")
    assert (fields["Номер ФН"], fields["Номер последнего ФД"]) == (b"9999078900000001", 3)
    assert (fields["Количество сообщений для ОФД"], str(fields["Срок действия"])) == (3, "2030-01-01")
    assert (fields["Номер смены"], fields["Номер чека"]) == (1, 1)


async def test_pyshtrih_moves_cash_and_prints_on_the_simulator():
    try:
        import pyshtrih
    except ModuleNotFoundError:
        skip_or_fail("needs pyshtrih")

    def run_commands(path):
        device = pyshtrih.ShtrihM01F(path, 115200)
        device.connect()
        try:
            device.repeat()
            device.income(500_00)
            device.outcome(120_50)
            device.open_drawer()
            device.print_string("Копия")
            device.feed(6, cash_tape=True)
            counters = [device.request_monetary_register(number) for number in (241, 242, 243)]
            return [counter["Содержимое регистра"] for counter in counters]
        finally:
            device.disconnect()

    harness = RegisterHarness(opening_cash=0)
    await harness.sign_sale()
    async with serve_pty(harness.simulator) as path:
        counters = await asyncio.to_thread(run_commands, path)
    totals, machine = await harness.register.read_totals(), harness.machine
    assert counters == [379_50, 500_00, 120_50]
    assert counters == [amount * 100 for amount in (totals.cash_in_drawer, totals.cash_in, totals.cash_out)]
    assert (machine.copied_numbers, machine.drawer_open_count, machine.printed_lines) == ([3], 1, ["Копия"])
