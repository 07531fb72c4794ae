"""Tests `fiscalflow submit` against a running server."""

import json
import socket
import tracemalloc
from pathlib import Path

import pytest

from fiscalflow.cli.common.json_files import iter_entries
from tests.support.processes import read_sandbox_tenant, request_json, start_process
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice


@pytest.fixture(scope="module")
def server(simulator, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    options = ("--sandbox", "--simulator", simulator, "--data", directory, "--port", 0)
    with start_process("serve", *options, discovery_period_seconds=0.05) as process:
        process.key = read_sandbox_tenant(directory)["api_key"]
        yield process


@pytest.fixture
def submit_content(cli, server):
    def run_submit(content, *flags, exits=0, url=server.url, key=server.key):
        Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli("submit", "file", "--url", url, "--key", key, *flags, exits=exits)
        return [json.loads(text) for text in result.stdout.splitlines()] if "--json" in flags else result

    return run_submit


def to_json_lines(*invoices):
    return "".join(json.dumps(invoice, ensure_ascii=False) + "\n" for invoice in invoices)


def get_bookings(simulator, prefix):
    bookings = request_json(f"{simulator}/control/zatca/ledger")[1]["bookings"]
    return [booking for booking in bookings if booking["invoice_number"].startswith(prefix)]


def test_every_file_format_of_the_same_invoices_books_them_once(submit_content, simulator):
    invoices = [
        make_standard_invoice("SAME-1"),
        make_simplified_invoice("SAME-2", line_items=[make_line_item(name="قهوة ,]\u2028عربية")]),
    ]
    pretty, first = json.dumps(invoices, indent=2), submit_content(to_json_lines(*invoices), "--json")
    second_line = 2 + json.dumps(invoices[0], indent=2).count("\n") + 1

    for content, line_numbers in [
        (b"\xef\xbb\xbf" + to_json_lines(*invoices).replace("\n", "\r\n\r\n").encode(), [1, 3]),
        (to_json_lines(*invoices).strip().encode("utf-16"), [1, 2]),
        (to_json_lines(invoices[0]) + "\ufeff" + to_json_lines(invoices[1]), [1, 2]),
        (json.dumps(invoices), [1, 1]),
        (pretty, [2, second_line]),
        ("\n" + "\n".join(json.dumps(invoice, indent=2) for invoice in invoices), [2, second_line]),
        (json.dumps(invoices[0], indent=2), [1]),
    ]:
        expected = [
            result | {"line": line_number, "sent_before": True}
            for result, line_number in zip(first, line_numbers, strict=False)
        ]
        assert submit_content(content, "--json") == expected
    assert [result["status"] for result in first] == ["CLEARED"] * 2
    assert len(get_bookings(simulator, "SAME")) == 2


def test_numbers_stay_exact(submit_content, simulator):
    # As a float this price is 1.005, which would round up.
    invoice = json.dumps(
        [make_standard_invoice("EXACT", line_items=[make_line_item(quantity=1, unit_price="?")])]
    )
    submit_content(invoice.replace('"?"', "1.00499999999999999999"))

    assert get_bookings(simulator, "EXACT")[0]["total"] == "1.15"


def test_each_error_names_its_line_and_affects_no_other_line(submit_content, simulator):
    invalid = make_standard_invoice("MIX-2", total_amount=1)
    content = '{"broken\n' + to_json_lines(
        make_standard_invoice("MIX-1"),
        invalid,
        make_standard_invoice("MIX-1", note="x"),
        {"\x1b[2J": 1},
        make_standard_invoice(discount=float("nan")),
    )
    output = submit_content(content, exits=3)

    assert [text.split()[1:3] for text in output.stdout.splitlines()] == [
        [str(number), status]
        for number, status in enumerate(
            ["INVALID", "CLEARED", "REJECTED", "CONFLICT", "INVALID", "INVALID"], 1
        )
    ]
    assert "BR-CO-15: total_amount" in output.stdout
    assert r"\x1b[2J" in output.stdout
    assert "Of 6: 3 INVALID" in output.stderr
    assert "--retry-rejected" not in output.stdout

    corrected = to_json_lines(make_standard_invoice("MIX-1"), make_standard_invoice("MIX-2"))
    assert submit_content(corrected, "--json", exits=3)[1]["status"] == "CONFLICT"
    submit_content(corrected, "--retry-rejected")
    assert len(get_bookings(simulator, "MIX")) == 2


def test_an_outage_has_a_different_exit_code_from_invalid_input(submit_content, simulator):
    request_json(
        f"{simulator}/control/zatca/faults", {"kind": "down", "invoice_number": "DOWN", "times": None}
    )

    assert (
        submit_content(to_json_lines(make_standard_invoice("DOWN")), "--json", "--no-wait")[0]["status"]
        == "CREATED"
    )
    assert "HTTP 503" in submit_content(to_json_lines(make_standard_invoice("DOWN")), exits=4).stdout


def test_a_fatal_error_reports_its_cause_and_nothing_is_booked(submit_content, simulator):
    valid = to_json_lines(make_standard_invoice("STOP"))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        for content, options, cause in [
            (" \n[]", {}, "holds no invoice"),
            (f"[\n{valid},\n{{]", {}, "line 4"),
            ("[" * 100_000, {}, "nested too deeply"),
            (valid.encode() + b"\n" * 100_000 + "قهوة".encode("cp1256"), {}, "Save it as UTF-8"),
            (valid, {"key": "ff_wrong"}, "HTTP 401"),
            (valid, {"url": "localhost"}, "--url must be"),
            (valid, {"url": simulator}, "HTTP 404"),
            (valid, {"url": f"http://127.0.0.1:{closed_socket.getsockname()[1]}"}, "Is the server running?"),
        ]:
            assert cause in submit_content(content, exits=1, **options).stderr
    assert get_bookings(simulator, "STOP") == []


@pytest.fixture
def submit_path(cli, server):
    return lambda *arguments, exits=0: cli(
        "submit", *arguments, "--url", server.url, "--key", server.key, exits=exits
    )


def test_the_template_clears_once_in_either_format(cli, submit_path, simulator):
    for name, is_repeat in [("sales.XLSX", False), ("sales.csv", True)]:
        cli("template", name)
        results = [json.loads(text) for text in submit_path(name, "--json").stdout.splitlines()]

        assert [(result["line"], result["sent_before"]) for result in results] == [
            (row_number, is_repeat) for row_number in (2, 4, 5, 6)
        ]
    totals = {booking["invoice_number"]: booking["total"] for booking in get_bookings(simulator, "EXAMPLE")}
    assert totals == {
        "EXAMPLE-1": "2070.00",
        "EXAMPLE-2": "36.00",
        "EXAMPLE-3": "37.50",
        "EXAMPLE-4": "402.50",
    }
    assert "exists" in cli("template", "sales.csv", exits=1).stderr
    assert "must end in" in cli("template", "sales.pdf", exits=1).stderr
    assert sorted(path.name for path in Path().glob("sales*")) == ["sales.XLSX", "sales.csv"]


def test_refused_rows_are_written_to_a_file_that_can_be_corrected_and_submitted(submit_path, simulator):
    Path("sales.csv").write_text(
        "December sales\n"
        "Invoice Number;Invoice Date;Item Name;Quantity;Unit Price;Tax Rate;Branch\n"
        "ROW-1;2026-12-01;Chair;2;1.350,00;15%;Olaya\n"
        "ROW-2;03/12/2026;Chair;1;10;15;Olaya\n"
        "ROW-3;2026-12-01;Chair;1;10;15;Olaya\n"
        "ROW-3;2026-12-01;Desk;1;10;14;Olaya\n"
    )
    output = submit_path("sales.csv", exits=3)
    report = Path("sales.errors.csv")

    assert "row 4  INVALID  ROW-2  cell_invalid: invoice_date: Cell B4: '03/12/2026' can be" in output.stdout
    assert "BR-KSA-84: tax_rate: Cell F6: " in output.stdout
    assert "Ignored columns: Branch." in output.stderr
    assert "sales.errors.csv. Correct that file, and submit it with --retry-rejected." in output.stderr
    assert [row[:5] for row in report.read_text().splitlines()[1:]] == ["ROW-2", "ROW-3", "ROW-3"]
    assert "sales.errors.csv" in submit_path("sales.csv", exits=3).stderr

    report.write_text(corrected := report.read_text().replace(";14;", ";15;"))
    assert "sales.errors-2.csv" in submit_path("sales.csv", exits=3).stderr
    assert report.read_text() == corrected
    output = submit_path(report, exits=3)
    assert "and is REJECTED. To correct it, submit with --retry-rejected." in output.stdout
    assert "Correct that file, and submit it with --retry-rejected." in output.stderr
    submit_path(report, "--retry-rejected", "--date-order", "dmy", "--errors", "remaining.csv")
    assert len(Path("remaining.csv").read_text().splitlines()) == 1
    assert sorted(booking["total"] for booking in get_bookings(simulator, "ROW")) == [
        "11.50",
        "23.00",
        "3105.00",
    ]


def test_a_note_above_its_original_is_compared_with_it(submit_path):
    Path("sales.csv").write_text(
        "invoice_number,invoice_date,item_name,quantity,unit_price,tax_rate,invoice_type,"
        "original_invoice_number,reason\n"
        "ORDER-2,2026-12-02,Chair,10,100,15,381,ORDER-1,Returned\n"
        "ORDER-1,2026-12-01,Chair,1,100,15\n"
    )

    assert [text.split()[1:3] for text in submit_path("sales.csv", exits=3).stdout.splitlines()] == [
        ["3", "CLEARED"],
        ["2", "REJECTED"],
    ]


def test_an_unusable_spreadsheet_or_option_stops_the_command(submit_path):
    Path("sales.csv").write_text(
        "invoice_number,invoice_date,item_name,quantity,unit_price,tax_rate,VAT\x1b\n"
    )
    Path("sales.json").write_text("[]")
    for arguments, cause in [
        (["sales.csv"], r"'VAT\x1b' in cell G1"),
        (["sales.csv", "--ignore-column", "vat"], "holds no invoice"),
        (["sales.csv", "--errors", "sales.csv"], "must not be the submitted file"),
        (["sales.json", "--sheet", "January"], "is read as JSON"),
    ]:
        assert cause in submit_path(*arguments, exits=1).stderr


def test_json_lines_are_read_in_constant_memory(tmp_path):
    (tmp_path / "large.jsonl").write_text(to_json_lines(make_standard_invoice()) * 20_000)
    tracemalloc.start()
    try:
        valid_count = sum(entry.error is None for entry in iter_entries(tmp_path / "large.jsonl"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (valid_count, peak_bytes < (tmp_path / "large.jsonl").stat().st_size / 10) == (20_000, True)
