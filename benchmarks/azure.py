"""Reports the Azure requests per document on the emulators, and per chain entry in a model of scale-out."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from benchmarks.harness import PROJECT_ROOT, print_report

if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        results_path = Path(directory, "results.xml")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "tests/adapters/azure/test_budgets.py",
            "tests/adapters/azure/test_chain_contention.py",
            f"--junitxml={results_path}",
        ]
        subprocess.run(
            command, cwd=PROJECT_ROOT, env=os.environ | {"CI": "true"}, stdout=sys.stderr, check=True
        )
        calls = {
            element.attrib["name"]: json.loads(element.attrib["value"])
            for element in ElementTree.parse(results_path).iter("property")
        }
    ratios = {
        "receipt_16_cosmos_calls": 16 / calls["receipt"]["cosmos"],
        "receipt_25_calls": 25 / sum(calls["receipt"].values()),
        "invoice_10_calls": 10 / sum(calls["invoice"].values()),
        "chain_2_writes_per_link": 2 / calls["chain_saturated_40"]["writes_per_link"],
        "chain_1_read_per_link": 1 / calls["chain_saturated_40"]["reads_per_link"],
        "chain_500_links_per_second": calls["chain_saturated_40"]["links_per_second"] / 500,
    }
    print_report(ratios, **calls)
