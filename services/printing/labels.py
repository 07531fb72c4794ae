"""The Arabic and English names of the codes in an invoice."""

from typing import NamedTuple


class Label(NamedTuple):
    arabic: str
    english: str


TITLES = {
    ("388", "standard"): Label("فاتورة ضريبية", "Tax Invoice"),
    ("388", "simplified"): Label("فاتورة ضريبية مبسطة", "Simplified Tax Invoice"),
    ("381", "standard"): Label("إشعار دائن", "Credit Note"),
    ("381", "simplified"): Label("إشعار دائن لفاتورة ضريبية مبسطة", "Simplified Credit Note"),
    ("383", "standard"): Label("إشعار مدين", "Debit Note"),
    ("383", "simplified"): Label("إشعار مدين لفاتورة ضريبية مبسطة", "Simplified Debit Note"),
    ("386", "standard"): Label("فاتورة ضريبية لدفعة مقدمة", "Prepayment Tax Invoice"),
    ("386", "simplified"): Label("فاتورة ضريبية مبسطة لدفعة مقدمة", "Simplified Prepayment Tax Invoice"),
}

# In the order of their digits in the transaction code.
TRANSACTION_FLAGS = (
    Label("صادرة من طرف ثالث نيابة عن المورد", "Issued by a third party"),
    Label("توريد مفترض", "Nominal supply"),
    Label("تصدير", "Export"),
    Label("فاتورة ملخصة", "Summary invoice"),
    Label("صادرة من العميل نيابة عن المورد", "Self-billed"),
)
TEST_NOTICE = Label("مستند تجريبي ليس له أثر نظامي", "Test document with no legal effect")

OTHER_IDENTIFIER = Label("معرّف آخر", "Other ID")
IDENTIFIER_SCHEMES = {
    "CRN": Label("السجل التجاري", "CR number"),
    "TIN": Label("الرقم المميز", "TIN"),
    "MOM": Label("ترخيص البلدية", "Municipal licence"),
    "MLS": Label("ترخيص الموارد البشرية", "MHRSD licence"),
    "SAG": Label("ترخيص الاستثمار", "MISA licence"),
    "700": Label("الرقم الموحد", "Unified number"),
    "NAT": Label("الهوية الوطنية", "National ID"),
    "GCC": Label("الهوية الخليجية", "GCC ID"),
    "IQA": Label("رقم الإقامة", "Iqama number"),
    "PAS": Label("جواز السفر", "Passport"),
}

PAYMENT_MEANS = {
    "10": Label("نقداً", "Cash"),
    "20": Label("شيك", "Cheque"),
    "30": Label("تحويل", "Credit transfer"),
    "42": Label("حساب بنكي", "Bank account"),
    "48": Label("بطاقة بنكية", "Bank card"),
    "49": Label("خصم مباشر", "Direct debit"),
    "54": Label("بطاقة ائتمان", "Credit card"),
    "55": Label("بطاقة خصم", "Debit card"),
}

TAX_CATEGORIES = {
    "S": Label("النسبة الأساسية", "Standard rate"),
    "Z": Label("نسبة الصفر", "Zero-rated"),
    "E": Label("معفى", "Exempt"),
    "O": Label("غير خاضع", "Out of scope"),
}

# The law requires the reason in Arabic, and the XML has it in English by default.
ARABIC_EXEMPTION_REASONS = {
    "VATEX-SA-29": "الخدمات المالية",
    "VATEX-SA-29-7": "خدمات التأمين على الحياة",
    "VATEX-SA-30": "التوريدات العقارية المعفاة",
    "VATEX-SA-32": "صادرات السلع",
    "VATEX-SA-32(bis)": "توريد بموجب المادة 32 مكرر من اللائحة التنفيذية",
    "VATEX-SA-33": "صادرات الخدمات",
    "VATEX-SA-34-1": "النقل الدولي للسلع",
    "VATEX-SA-34-2": "النقل الدولي للركاب",
    "VATEX-SA-34-3": "الخدمات المرتبطة مباشرة بالنقل الدولي للركاب",
    "VATEX-SA-34-4": "توريد وسائل النقل المؤهلة",
    "VATEX-SA-34-5": "الخدمات المتصلة بنقل السلع أو الركاب",
    "VATEX-SA-35": "الأدوية والمعدات الطبية",
    "VATEX-SA-36": "المعادن المؤهلة",
    "VATEX-SA-EDU": "التعليم الأهلي للمواطنين",
    "VATEX-SA-HEA": "الرعاية الصحية الخاصة للمواطنين",
    "VATEX-SA-MLTRY": "توريد السلع العسكرية المؤهلة",
    "VATEX-SA-DIPLOMAT": "توريد مؤهل للبعثات الدبلوماسية",
    "VATEX-SA-DUTYFREE": "توريد سلع مؤهل في الأسواق الحرة",
    "VATEX-SA-ROYALDECREE": "توريد تتحمل الدولة ضريبته",
    "VATEX-SA-OOS": "غير خاضع لضريبة القيمة المضافة",
}
