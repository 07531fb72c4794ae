"""Russian receipts: the POS request, the resolved sale that is signed, and the fiscal document."""

from domain.russia.codes import (
    ALL_FEATURES,
    AgentType,
    CorrectionType,
    Feature,
    MarkingStatus,
    Measure,
    PaymentMethod,
    PaymentType,
    SaleType,
    TaxSystem,
    Vat,
)
from domain.russia.corrections import convert_late_sale, validate_correction_date
from domain.russia.fiscal_doc import FiscalDoc, build_qr_text
from domain.russia.marking import (
    PERMISSION_AUTHORITY,
    PERMISSION_DECREE_DATE,
    PERMISSION_DECREE_NUMBER,
    ResolvedMarking,
    ResolvedPermission,
)
from domain.russia.resolution import ShopSettings, resolve_sale
from domain.russia.resolved import (
    FeatureUse,
    ResolvedCorrection,
    ResolvedItem,
    ResolvedPayment,
    ResolvedSale,
    ResolvedSupplier,
)
from domain.russia.sale import Sale
from domain.russia.sale_digest import compute_sale_digest

__all__ = [
    "ALL_FEATURES",
    "PERMISSION_AUTHORITY",
    "PERMISSION_DECREE_DATE",
    "PERMISSION_DECREE_NUMBER",
    "AgentType",
    "CorrectionType",
    "Feature",
    "FeatureUse",
    "FiscalDoc",
    "MarkingStatus",
    "Measure",
    "PaymentMethod",
    "PaymentType",
    "ResolvedCorrection",
    "ResolvedItem",
    "ResolvedMarking",
    "ResolvedPayment",
    "ResolvedPermission",
    "ResolvedSale",
    "ResolvedSupplier",
    "Sale",
    "SaleType",
    "ShopSettings",
    "TaxSystem",
    "Vat",
    "build_qr_text",
    "compute_sale_digest",
    "convert_late_sale",
    "resolve_sale",
    "validate_correction_date",
]
