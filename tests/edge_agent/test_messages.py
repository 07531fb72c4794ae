"""The Russian catalogue covers every message in the source that a cashier can see."""

import ast
import re

import pytest

from edge_agent.messages import translate_message
from edge_agent.messages.translation import read_translations, split_sentences
from tests.domain.russia.sales import CORRECTION, TEA_ITEM, collect_field_errors
from tests.support.paths import PROJECT_ROOT

SOURCE_PATTERNS = [
    *("edge_agent/register/**/*.py", "edge_agent/workers/*.py", "edge_agent/api/*.py", "edge_agent/agent.py"),
    *(
        "edge_agent/cloud_client.py",
        "edge_agent/cashier.py",
        "edge_agent/intake.py",
        "edge_agent/alerts.py",
        "domain/russia/*.py",
    ),
]
# Text for a Saudi unit, an HTTP header or a log, and a template that is tested below with its values.
EXEMPT_PATTERN = re.compile(r"Saudi|/api/v1/invoices|the edge unit's|^Basic |^Bearer |7 minutes 7|^7 worker$")
CYRILLIC_PATTERN = re.compile("[а-я]")


def is_internal_text(node):
    match node:
        case ast.Expr(ast.Constant()) | ast.keyword("description" | "title" | "summary"):
            return True
        case ast.Call(ast.Attribute(ast.Name("log" | "re")) | ast.Name("ValueError" | "TypeError")):
            return True
    return False


def iter_strings(node):
    """Yield the string literals under `node`, with 7 for each interpolated value."""
    match node:
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr(values):
            yield "".join(value.value if isinstance(value, ast.Constant) else "7" for value in values)
        case _ if not is_internal_text(node):
            for child in ast.iter_child_nodes(node):
                yield from iter_strings(child)


def list_source_sentences(root):
    paths = [path for pattern in SOURCE_PATTERNS for path in root.glob(pattern) if path.name != "metrics.py"]
    return sorted(
        {
            sentence.strip()
            for path in paths
            for text in iter_strings(ast.parse(path.read_text()))
            if (text.endswith(".") or re.match(r"(7 | )?[A-Z][A-Za-z']* [A-Za-z']*[a-z]", text))
            and not re.match(r"SELECT|UPDATE|DELETE", text)
            and not EXEMPT_PATTERN.search(text)
            for sentence in split_sentences(text)
            if re.search("[a-z]{3}", sentence)
        }
    )


def is_translated(sentence):
    # An interpolated value at either end may be another message.
    sentence = re.sub("^(7 )+(?=[A-Z])|(?<=`)7$", "", sentence)
    return bool(CYRILLIC_PATTERN.search(translate_message(sentence, "ru")))


def test_every_source_message_has_a_translation():
    sentences = list_source_sentences(PROJECT_ROOT)
    assert len(sentences) > 150
    assert [sentence for sentence in sentences if not is_translated(sentence)] == []


def test_a_translation_uses_only_the_fields_of_its_source():
    for source, translation in read_translations("ru").items():
        assert set(re.findall(r"\{\w+\}", translation)) == set(re.findall(r"\{\w+\}", source)) - {"{kind}"}
        assert split_sentences(source) == [source]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("Signed and printed.", "Чек пробит и напечатан."),
        (
            "Signed. The register is out of paper. Load a roll and close the cover (error 6Bh).",
            "Чек пробит. В кассе закончилась бумага. Вставьте рулон и закройте крышку (ошибка 6Bh).",
        ),
        (
            "items.0, with VAT rate 22: The register refuses a value (error 33h). Firmware text: {0} Set it",
            "items.0, ставка НДС 22: Касса не принимает одно из значений (ошибка 33h). "
            "Сообщение кассы: {0} Set it",
        ),
        (
            "The register's clock is 6 minutes behind this computer's.",
            "Часы кассы отстают на 6 мин от часов компьютера.",
        ),
        ("The payments add up to 1.50, and the sale's total is 2.00.", "Оплачено 1.50, а итог чека 2.00."),
        ("No entry. Ask the OFD.", "No entry. Обратитесь к ОФД."),
        ("", ""),
        ("a: " * 5000, "a: " * 5000),
    ],
    ids=range(8),
)
def test_a_message_is_translated_sentence_by_sentence(text, expected_text):
    assert (translate_message(text, "ru"), translate_message(text, "en")) == (expected_text, text)


@pytest.mark.parametrize(
    "fields",
    [
        {"pos_id": 1, "type": "gift", "items": [], "payments": {}, "print": 1, "prepayment_receipts": 1},
        {"pos_id": "", "items": [TEA_ITEM] * 401, "cashier": "a" * 1001, "coupon": 1},
        {"items": [{"payment_object": "1"}], "correction": CORRECTION | {"base_date": "2026-02-30"}},
    ],
)
def test_the_validation_errors_of_pydantic_are_translated(fields):
    messages = collect_field_errors(**fields).values()
    assert [
        message
        for message in messages
        if not CYRILLIC_PATTERN.match(translate_message(message, "ru").lower())
    ] == []


@pytest.mark.parametrize("limit", ["300,000 values", "50,000 arrays and objects"])
def test_a_json_limit_is_translated_with_its_unit(limit):
    assert re.findall("[A-Za-z]+", translate_message(f"The JSON has more than {limit}.", "ru")) == ["JSON"]
