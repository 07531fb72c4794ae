"""Tests that the soak test's checks can fail. The soak test itself is too long for CI."""

from types import SimpleNamespace

import pytest

from domain.zatca.signing import FIRST_PIH
from fiscalflow.sandbox.tenants import SELLERS
from tests.simulation import soak_checks
from tests.simulation.programs import RestartableProcess

VAT_NUMBER = next(iter(SELLERS.values())).vat_number
BOOKING = {"vat_number": VAT_NUMBER, "invoice_number": "N-1", "hash": "h", "icv": 1, "pih": FIRST_PIH}
LISTED_DOCUMENT = {"id": "a", "status": "CLEARED", "hash": "h"}


def run_ledger_checks(ledger=(BOOKING,), shown=(LISTED_DOCUMENT,), told=LISTED_DOCUMENT):
    soak = SimpleNamespace(
        authorities=SimpleNamespace(
            zatca=SimpleNamespace(ledger=lambda: ledger), atol=SimpleNamespace(ledger=list)
        ),
        registers=[SimpleNamespace(receipts=[])] * 2,
        acknowledgements={"invoice": {(0, "N-1"): told}, "online": {}, "shop": {}, "edge unit": {}},
        decided_ids=set(),
    )
    listings = {(0, "invoices"): shown, (0, "receipts"): [], (1, "invoices"): [], (1, "receipts"): []}
    return "\n".join(soak_checks.check_ledgers(soak, listings))


def test_consistent_booking_passes():
    assert run_ledger_checks() == ""


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"ledger": [BOOKING, BOOKING]}, "booked 2 times"),
        ({"ledger": []}, "booked 0 times"),
        ({"ledger": [BOOKING | {"icv": 2}]}, "chain breaks"),
        (
            {"ledger": [BOOKING, *(BOOKING | {"icv": 2, "pih": "h", "hash": hash} for hash in "ab")]},
            "breaks at 2",
        ),
        ({"shown": [LISTED_DOCUMENT | {"hash": None}]}, "is shown as"),
        ({"shown": []}, "is shown as {}"),
        ({"told": LISTED_DOCUMENT | {"hash": "another"}}, "was answered with"),
    ],
)
def test_each_mismatch_is_reported(overrides, expected_error):
    assert expected_error in run_ledger_checks(**overrides)


@pytest.mark.parametrize(("rss_samples_mb", "is_leak"), [([90, 100, 101], False), ([90, 100, 110], True)])
def test_growth_after_warming_up_is_a_leak(tmp_path, rss_samples_mb, is_leak):
    program = RestartableProcess(tmp_path, "server")
    program.rss_samples_mb = rss_samples_mb
    assert bool(list(soak_checks.check_memory_growth([program]))) == is_leak


@pytest.mark.parametrize(("ledger", "error_count"), [([100, -200], 0), ([100, 100, -200], 1), ([300], 3)])
def test_a_doubled_lost_or_unrequested_cash_move_is_reported(ledger, error_count):
    register = SimpleNamespace(machine=SimpleNamespace(memory=SimpleNamespace(cash_movements=ledger)))
    assert len(list(soak_checks.check_cash_moves([[100, -200]], [register]))) == error_count
