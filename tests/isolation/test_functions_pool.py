"""The CPU pool inside Microsoft's worker library, on the deployed package."""

from runpy import run_path
from zipfile import ZipFile

import pytest

from fiscalflow.sandbox.demo.azure import PROJECT_DIRECTORY, run_emulated_app
from tests.support.samples import make_line_item, make_standard_invoice
from tests.support.shared_data import skip_or_fail


@pytest.mark.slow
async def test_a_large_invoice_clears_under_microsofts_worker(azure_emulators, tmp_path):
    if not (PROJECT_DIRECTORY / ".venv-worker/.installed").exists():
        skip_or_fail("needs Python 3.14 and Microsoft's worker library, which `make azure-tools` installs")
    run_path(PROJECT_DIRECTORY / "infra/app_package.py")["build_package"](tmp_path / "app.zip")
    ZipFile(tmp_path / "app.zip").extractall(tmp_path / "app")
    worker_python = PROJECT_DIRECTORY / ".venv-worker/bin/python"

    settings = {"verdict_wait_seconds": 60}
    async with run_emulated_app(
        azure_emulators, settings, project=tmp_path / "app", worker_python=worker_python
    ) as app:
        body = make_standard_invoice(line_items=[make_line_item()] * 500)
        invoice = await app.client.call_invoice_api("POST", body=body)
    assert (invoice["status"], invoice["total_amount"]) == ("CLEARED", "402500.00")
