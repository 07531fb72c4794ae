"""Measures five-line receipts on the ATOL route, one per HTTP request, from intake to completion."""

from functools import partial

from benchmarks import engines
from benchmarks.harness import isolate_network, print_report

MAX_MEGABYTES = 300
MAX_CPU_FACTOR = 3

if __name__ == "__main__":
    isolate_network()
    fiscalflow = engines.measure_receipts(engines.run_fiscalflow, 16_000)
    restate = engines.measure_receipts(engines.run_restate, 8_000)
    one_worker = engines.measure_receipts(partial(engines.run_fiscalflow, options=("--workers", 1)), 8_000)
    bare_server = engines.measure_receipts(engines.run_bare_server, 16_000)
    dbos = engines.measure_receipts(engines.run_dbos, 1_500)
    ratios = {
        "twice_restates_rate": fiscalflow["per_second"] / (2 * restate["per_second"]),
        "half_restates_p50": restate["p50_ms"] / (2 * fiscalflow["p50_ms"]),
        "ten_times_dbos": fiscalflow["per_second"] / (10 * dbos["per_second"]),
        "under_300_mb": MAX_MEGABYTES / fiscalflow["megabytes"],
        "thrice_bare_cpu": MAX_CPU_FACTOR * bare_server["cpu_ms_each"] / one_worker["cpu_ms_each"],
    }
    print_report(
        ratios,
        fiscalflow=fiscalflow,
        one_worker=one_worker,
        bare_server=bare_server,
        restate=restate,
        dbos=dbos,
    )
