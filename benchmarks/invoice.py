"""Measures five-line standard invoices on one chain, from POST to CLEARED, including signing."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import engines, work
from benchmarks.harness import (
    encode_request,
    fetch_json,
    get_cpu_seconds,
    isolate_network,
    print_report,
    require,
    run_load,
)

SLOW_CONCURRENCY = 500


def measure_invoices(invoice_count: int, concurrency: int, delay_seconds: float) -> dict[str, float]:
    total_count = invoice_count + 2 * concurrency
    with (
        TemporaryDirectory() as directory,
        engines.run_stub(delay_seconds) as stub_port,
        engines.run_fiscalflow(Path(directory), stub_port) as engine,
    ):
        requests = [
            encode_request(
                "POST", "/api/v1/invoices", work.build_invoice(number) | work.BUYER, engine.headers
            )
            for number in range(total_count)
        ]
        warmup_result = run_load(engine.port, requests[invoice_count:], concurrency)
        cpu_before = get_cpu_seconds(*engine.pids)
        result = run_load(engine.port, requests[:invoice_count], concurrency)
        cpu_seconds_used = get_cpu_seconds(*engine.pids) - cpu_before
        icvs = sorted(
            invoice["icv"]
            for invoice in map(json.loads, warmup_result.bodies + result.bodies)
            if invoice["status"] == "CLEARED"
        )
        require(icvs == list(range(1, total_count + 1)), f"the cleared ICVs are not 1 to {total_count}")
        require(
            fetch_json(stub_port, "GET", "/counts") == {"cleared": total_count},
            f"the stub did not clear {total_count} invoices",
        )
        return {
            "per_second": result.per_second,
            "p50_ms": result.p50_ms,
            "cpu_ms_each": cpu_seconds_used / invoice_count * 1000,
        }


if __name__ == "__main__":
    isolate_network()
    instant_result, slow_result = (
        measure_invoices(8_000, engines.CONCURRENCY, 0),
        measure_invoices(10_000, SLOW_CONCURRENCY, 1),
    )
    restate = engines.measure_receipts(engines.run_restate, 8_000)
    ratios = {
        "restates_rate_and_a_half": instant_result["per_second"] / (1.5 * restate["per_second"]),
        "slow_authority_90_percent": slow_result["per_second"] / (0.9 * SLOW_CONCURRENCY),
    }
    print_report(ratios, instant_authority=instant_result, slow_authority=slow_result, restate=restate)
