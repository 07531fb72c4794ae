"""A register that deviates from the expected protocol must not duplicate a sale or block the queue."""

import re
from copy import replace

import pytest

from edge_agent.register import InDoubt, Refused
from simulators.register import Fault, RegisterFaultKind
from simulators.web_requests import TaskFaultKind
from tests.edge_agent.register.drivers import HARNESS_CLASSES, AtolHarness, ShtrihHarness
from tests.edge_agent.register.harness import TEA_SALE
from tests.edge_agent.register.test_atol import MILK_SALE
from tests.edge_agent.register.test_contract import CORRECTION_SALE


def assert_signed_once_and_held(harness, outcome):
    assert len(harness.simulator.receipts) == 1
    assert (type(outcome), outcome.needs_person) == (InDoubt, True)
    assert f"document {harness.simulator.receipts[0].number} " in outcome.message


@pytest.mark.parametrize("driver", HARNESS_CLASSES)
@pytest.mark.parametrize("sale", [TEA_SALE, CORRECTION_SALE], ids=["sale", "correction"])
async def test_a_confirmed_document_with_another_total_is_not_signed_again(driver, sale):
    harness = HARNESS_CLASSES[driver](reported_total_offset=1)
    assert_signed_once_and_held(harness, await harness.try_sign(sale))


@pytest.mark.parametrize("model", [{"reported_total_offset": 1}, {"correction_type_code": 0x63}], ids=str)
async def test_an_unrecognized_record_does_not_prove_a_correction_unsigned(model):
    harness = ShtrihHarness(**model)
    harness.cut_power_after("sale", seconds=0)
    assert_signed_once_and_held(harness, await harness.try_sign(CORRECTION_SALE))


@pytest.mark.parametrize("is_response_lost", [False, True])
async def test_shtrih_recognizes_type_14h_as_a_correction(is_response_lost):
    harness = ShtrihHarness(correction_type_code=0x14)
    if is_response_lost:
        harness.cut_power_after("sale", seconds=0)
    doc = await harness.sign_sale(CORRECTION_SALE)
    assert (doc.is_correction, len(harness.simulator.receipts)) == (True, 1)


async def test_shtrih_firmware_without_corrections_refuses_only_the_correction():
    harness = ShtrihHarness()
    harness.simulator.faults.append(Fault(RegisterFaultKind.ERROR_BEFORE, 0x8D, error=0x37))
    outcome = await harness.try_sign(CORRECTION_SALE)
    assert (type(outcome), outcome.message.partition(":")[0]) == (Refused, "type")
    await harness.sign_sale()


async def test_atol_checks_a_code_again_after_one_error_420():
    harness = AtolHarness()
    harness.inject_fault(TaskFaultKind.ERROR_BEFORE, error=420)
    await harness.sign_sale(MILK_SALE)
    assert harness.simulator.executed["validateMarks"] == 2


async def test_atol_refuses_a_sale_after_a_repeated_error_420():
    harness = AtolHarness()
    for _ in range(3):
        harness.inject_fault(TaskFaultKind.ERROR_BEFORE, error=420)
    outcome = await harness.try_sign(MILK_SALE)
    assert (type(outcome), outcome.message.partition(":")[0]) == (Refused, "items.0.marking")
    assert not harness.simulator.receipts


async def test_atol_reads_the_drive_if_the_result_of_the_task_is_invalid():
    class NumericSignHarness(AtolHarness):
        async def send_request(self, *request):
            response = await super().send_request(*request)
            body = re.sub(rb'("fiscalDocumentSign": ?)"(\d+)"(?=.*"total")', rb"\1\2", response.body)
            self.has_modified_result |= body != response.body
            return replace(response, body=body)

    harness = NumericSignHarness()
    harness.has_modified_result = False
    doc = await harness.sign_sale()
    assert harness.has_modified_result
    assert [str(receipt.sign) for receipt in harness.simulator.receipts] == [doc.fiscal_sign]
