"""Generates sales and invoices whose text, amounts and optional fields vary as a real customer's do."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any
from uuid import UUID

_CENT = Decimal("0.01")
_INN_WEIGHTS = (2, 4, 10, 3, 5, 9, 4, 6, 8)


@dataclass(frozen=True)
class Vocabulary:
    """Words separated by spaces, from which names are drawn."""

    arabic: str
    english: str
    russian: str


BENCHMARK_VOCABULARY = Vocabulary(
    arabic="قهوة عربية تمر سكري فاخر ورق طباعة كرسي مكتب خشبي حاسوب محمول شاشة طابعة حبر أسود أزرق صيانة"
    " دورية تركيب مكيف مضخة مياه أنابيب نحاس دهان جدران إسمنت مقاوم بلاط رخام أبواب ألمنيوم زجاج عازل"
    " مولد كهربائي إطارات شاحنة زيت محرك عطور بخور أقمشة قطنية النخيل الواحة الصفا الروضة اليمامة",
    english="office chair cable plug toner cartridge laptop monitor bracket valve copper pipe pump filter"
    " annual maintenance licence switch router pallet carton gloves helmet cement marble tile paint"
    " generator tyre engine lubricant perfume cotton fabric falcon oasis horizon crescent summit harbour",
    russian="чай чёрный листовой сыр горный хлеб ржаной кофе зерновой мёд цветочный кефир творог сметана"
    " гречка макароны печенье овсяное шоколад горький колбаса варёная пельмени сибирские яблоки груши"
    " шампунь мыло детское батарейки лампа тетрадь ручка шариковая носки шерстяные салфетки бумажные",
)


class DocumentGenerator:
    def __init__(self, vocabulary: Vocabulary, seed: int) -> None:
        self._vocabulary, self._random = vocabulary, Random(seed)

    def build_sale(self, line_count: int = 5) -> dict[str, Any]:
        random = self._random
        items = [self._build_sale_item() for _ in range(line_count)]
        total = sum(Decimal(item["total"]) for item in items)
        is_cash = random.random() < 0.3
        payment = {"type": "cash" if is_cash else "card", "amount": str(total // 1 + 1 if is_cash else total)}
        return {
            "pos_id": f"POS-{random.randint(1, 12):03}",
            "type": "refund" if random.random() < 0.05 else "sale",
            "tax_system": "osn",
            "items": items,
            "payments": [payment],
            **self._select_fields(0.6, cashier=self._generate_words(self._vocabulary.russian, 2).title()),
            **self._select_fields(0.6, buyer_contact=f"+79{self._generate_digits(9)}"),
            **self._select_fields(
                0.1,
                buyer_name=f"ООО «{self._generate_words(self._vocabulary.russian, 1)}»",
                buyer_inn=self.generate_inn(),
            ),
        }

    def build_standard_invoice(self, number: int, line_count: int = 5) -> dict[str, Any]:
        words = self._select_saudi_words()
        due_date = datetime.now(UTC).date() + timedelta(days=self._random.randint(7, 90))
        return self.build_simplified_invoice(number, line_count) | {
            "buyer_name": self._generate_words(words, 3),
            "buyer_tax_number": self._generate_vat_number(),
            "buyer_address": self._build_address(words),
            **self._select_fields(0.4, purchase_order=f"PO-{self._generate_digits(7)}"),
            **self._select_fields(0.4, due_date=due_date.isoformat(), payment_means="30"),
            **self._select_fields(0.2, note=self._generate_words(words, 8)),
        }

    def build_simplified_invoice(self, number: int, line_count: int = 5) -> dict[str, Any]:
        issued_at = datetime.now(UTC) - timedelta(seconds=self._random.randint(0, 60))
        words = self._select_saudi_words()
        return {
            "invoice_number": f"INV-{issued_at.year}-{number:07}",
            "invoice_date": issued_at.isoformat(timespec="seconds"),
            "line_items": [self._build_invoice_line(words) for _ in range(line_count)],
        }

    def build_seller(self) -> dict[str, Any]:
        words = self._select_saudi_words()
        return {
            "name": self._generate_words(words, 3),
            "vat_number": self._generate_vat_number(),
            "identifier": {"scheme": "CRN", "value": self._generate_digits(10)},
            "address": self._build_address(words),
        }

    def build_upload(self, sequence: int, inn: str, line_count: int = 5) -> dict[str, Any]:
        """Return an edge agent's upload of a sale that its register has signed."""
        sale, sold_at = self.build_sale(line_count), datetime.now(UTC)
        total = sum(Decimal(item["total"]) for item in sale["items"])
        drive_number, fiscal_sign = self._generate_digits(16), str(self._random.getrandbits(32))
        return {
            "receipt_id": self.generate_uuid(),
            "sequence": sequence,
            "sold_at": sold_at.isoformat(),
            "hlc": f"{sold_at.timestamp() * 1000:.0f}",
            "signer": "register",
            "sale": sale,
            "ofd_acknowledged": True,
            "fiscal_doc": {
                "fiscal_doc_number": sequence,
                "fiscal_sign": fiscal_sign,
                "fiscal_datetime": f"{sold_at:%Y-%m-%dT%H:%M:00}",
                "fn_number": drive_number,
                "rn_kkt": self._generate_digits(16),
                "inn": inn,
                "shift_number": self._random.randint(1, 400),
                "receipt_number": self._random.randint(1, 400),
                "total": str(total),
                "qr_code_data": f"t={sold_at:%Y%m%dT%H%M}&s={total}&fn={drive_number}&i={sequence}"
                f"&fp={fiscal_sign}&n=1",
            },
        }

    def generate_uuid(self) -> str:
        return str(UUID(int=self._random.getrandbits(128), version=4))

    def generate_inn(self) -> str:
        digits = self._generate_digits(9)
        weighted_sum = sum(int(digit) * weight for digit, weight in zip(digits, _INN_WEIGHTS, strict=True))
        return f"{digits}{weighted_sum % 11 % 10}"

    def _build_sale_item(self) -> dict[str, Any]:
        random, price = self._random, self._generate_price()
        is_weighed = random.random() < 0.2
        quantity = Decimal(random.randint(100, 3000)) / 1000 if is_weighed else Decimal(random.randint(1, 6))
        words = self._generate_words(self._vocabulary.russian, random.randint(2, 4))
        return {
            "name": f"{words.capitalize()} {random.randint(1, 99) * 10} г",
            "price": str(price),
            "quantity": str(quantity),
            "total": str((price * quantity).quantize(_CENT)),
            "vat_rate": random.choice((22, 22, 10)),
            **({"measure": "kg"} if is_weighed else {}),
        }

    def _build_invoice_line(self, words: str) -> dict[str, Any]:
        return {
            "name": self._generate_words(words, self._random.randint(2, 4)),
            "quantity": self._random.randint(1, 40),
            "unit_price": str(self._generate_price()),
            "tax_rate": 15,
            **self._select_fields(0.5, sku=self._generate_digits(8)),
            **self._select_fields(0.1, discount=f"0.{self._generate_digits(2)}"),
        }

    def _build_address(self, words: str) -> dict[str, str]:
        return {
            "street": self._generate_words(words, 3),
            "building_number": self._generate_digits(4),
            "district": self._generate_words(words, 1),
            "city": self._generate_words(words, 1),
            "postal_code": self._generate_digits(5),
        }

    def _select_fields(self, probability: float, **fields: str) -> dict[str, str]:
        return fields if self._random.random() < probability else {}

    def _select_saudi_words(self) -> str:
        return self._vocabulary.arabic if self._random.random() < 0.6 else self._vocabulary.english

    def _generate_words(self, words: str, word_count: int) -> str:
        return " ".join(self._random.sample(words.split(), word_count))

    def _generate_digits(self, digit_count: int) -> str:
        return str(self._random.randrange(10 ** (digit_count - 1), 10**digit_count))

    def _generate_vat_number(self) -> str:
        return f"3{self._generate_digits(9)}00003"

    def _generate_price(self) -> Decimal:
        return (Decimal(self._random.randint(500, 250_000)) / 100).quantize(_CENT)
