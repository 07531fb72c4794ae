"""Trains a compression dictionary. It runs only explicitly: `pytest tests/formats/make_dictionary.py`.

A dictionary never changes, so this refuses to overwrite one. For a new one, raise VERSION and the format of
both stores. The samples are the stored values of generated documents of many sellers, so that no certificate
or name is frequent. Their words differ from those of the `size` benchmark.
"""

import json
from compression import zstd
from pathlib import Path

import msgspec
from cryptography import x509
from msgspec.structs import replace

from benchmarks.varied_documents import DocumentGenerator, Vocabulary
from domain.edge_protocol import UPLOAD_PATH
from domain.russia import ShopSettings
from domain.workflow.events import JobTerminal, encode_commit
from domain.zatca.parties import Seller
from fiscalflow.sandbox import tenants
from services.scan import iter_projections
from tests.services.scenario import sqlite_only

VERSION = 1
DICTIONARIES_DIRECTORY = Path(__file__).parents[2] / "adapters/compression/dictionaries"
DICTIONARY_BYTES = 32 * 1024
SELLER_COUNT, DOCUMENTS_PER_KIND = 60, 4

ZATCA_ISSUER = x509.Name.from_rfc4514_string("CN=PRZEINVOICESCA4-CA,DC=extgazt,DC=gov,DC=local")

TRAINING_VOCABULARY = Vocabulary(
    arabic="شركة مؤسسة مجموعة مصنع المحدودة للتجارة للمقاولات للخدمات الوطنية المتحدة الحديثة طريق شارع حي"
    " الملك الأمير الرياض جدة الدمام مكة المدينة الخبر تبوك أبها حليب أرز دجاج لحم عصير برتقال خبز جبن"
    " سكر ملح شاي أخضر صابون منظف علبة كيس كبير صغير قطعة غيار خدمة توصيل اشتراك شهري استشارة تدريب"
    " إيجار نقل تخزين هاتف سماعة شاحن كتاب قلم حقيبة حذاء قميص ثوب دواء كريم وجبة غداء سلطة طازج",
    english="company trading limited group factory services national united modern road street district"
    " king prince riyadh jeddah dammam milk rice chicken juice bread cheese sugar soap box large small"
    " spare part delivery subscription monthly consulting training rental storage phone charger book bag",
    russian="молоко вода питьевая сок апельсиновый масло сливочное рис сахар соль мука пшеничная курица"
    " говядина рыба свежая картофель морковь томаты огурцы бананы йогурт клубничный пакет майка услуга"
    " доставка товар заказ набор большой малый белый красный крем зубная паста порошок стиральный книга"
    " футболка мужская женская таблетки корм пицца салат суп напиток пиво светлое булочка конфеты",
)


async def post_documents(harness, generator, tenant):
    key, accounts, inn = await harness.add_tenant(tenant), harness.services.accounts, generator.generate_inn()
    domain = f"{generator.generate_uuid()[:8]}.example"
    account = replace(
        tenants.ATOL_ACCOUNT,
        group=tenant,
        inn=inn,
        email=f"info@{domain}",
        payment_address=f"https://{domain}",
        defaults=ShopSettings(),
    )
    await accounts.save_account(tenant, "SANDBOX", account)
    uploads = [generator.build_upload(number + 1, inn) for number in range(DOCUMENTS_PER_KIND)]
    batch = {"installation": generator.generate_uuid(), "receipts": uploads}
    response = await harness.send_request(
        "POST", UPLOAD_PATH, batch, await harness.add_device(tenant, tenant)
    )
    assert {result["result"] for result in response["results"]} == {"stored"}, response.body
    for number in range(DOCUMENTS_PER_KIND):
        # Clients differ in their JSON separators and escapes.
        options = {"ensure_ascii": number == 0, "separators": (",", ":") if number % 2 else None}
        for path, request in (
            ("invoices", generator.build_standard_invoice(2 * number)),
            ("invoices", generator.build_simplified_invoice(2 * number + 1)),
            ("receipts", generator.build_sale()),
        ):
            body, headers = (
                json.dumps(request, **options).encode(),
                {"Idempotency-Key": generator.generate_uuid()},
            )
            response = await harness.send_request("POST", f"/api/v1/{path}", body, key, headers)
            assert response["status"] == "CLEARED", response.body
    await harness.run_due_work()
    return (await accounts.list_units(tenant, "SANDBOX"))[0].id


def remove_legal_copy(event):
    """A legal copy is compressed against the submission, and has the simulator's certificate."""
    return replace(event, legal_copy="") if isinstance(event, JobTerminal) and event.legal_copy else event


async def collect_samples(harness, monkeypatch):
    generator, store, samples = DocumentGenerator(TRAINING_VOCABULARY, seed=1), harness.store, []
    for _ in range(SELLER_COUNT):
        tenant = f"t{generator.generate_uuid()[:8]}"
        monkeypatch.setitem(tenants.SELLERS, tenant, Seller.model_validate(generator.build_seller()))
        chain = await post_documents(harness, generator, tenant)
        samples += map(msgspec.json.encode, await store.chains.list_entries(chain, 0, 100))
    async for page in iter_projections(store):
        for projection in page:
            samples.append(msgspec.json.encode(projection.summary))
            for commit in await store.streams.load_commits(projection.id):
                samples.append(encode_commit(list(map(remove_legal_copy, commit))))
    return samples


@sqlite_only
async def test_write_dictionary(harness, monkeypatch):
    monkeypatch.setattr("simulators.zatca.certificates._ISSUER", ZATCA_ISSUER)
    samples = await collect_samples(harness, monkeypatch)
    content = zstd.train_dict(samples, DICTIONARY_BYTES).dict_content
    with (DICTIONARIES_DIRECTORY / f"{VERSION}.zdict").open("xb") as file:
        # Bytes 4 to 7 are the dictionary's ID, which each frame repeats.
        file.write(content[:4] + VERSION.to_bytes(4, "little") + content[8:])
