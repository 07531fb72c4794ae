"""Detects firmware that would sign another VAT rate than the requested one."""

from datetime import datetime

from domain.russia import ResolvedSale, Vat
from edge_agent.register.shtrih import responses
from edge_agent.register.shtrih.device import RegisterDevice
from edge_agent.register.shtrih.receipt import VAT_BYTES

_REPLACE_20_WITH_22_FIELD = (17, 1, 71)
_VAT_TABLE = 6
_VAT_ROWS = {rate: row for row, rate in enumerate(VAT_BYTES, start=1)}
_MIN_VAT_ROW_COUNT = 6


async def find_vat_error(device: RegisterDevice, sale: ResolvedSale, now: datetime) -> str | None:
    """Return an error message if the firmware would alter a VAT rate of `sale`, else None.

    Some firmware signs a different rate from the requested one, and reports no error.
    """
    rates = {item.vat_rate for item in sale.items}
    newest_rate = max(rates, key=_VAT_ROWS.__getitem__)
    if (
        _VAT_ROWS[newest_rate] > _MIN_VAT_ROW_COUNT
        and await device.read_table_field(_VAT_TABLE, _VAT_ROWS[newest_rate], 1) is None
        and await device.read_table_field(_VAT_TABLE, 1, 1) is not None
    ):
        return f"The register's firmware does not know VAT rate {newest_rate}. Update the firmware."
    if rates & {Vat.RATE_20, Vat.RATE_20_120} and now.year >= 2026:
        replacement_flag = await device.read_table_field(*_REPLACE_20_WITH_22_FIELD)
        if replacement_flag and responses.decode_uint(replacement_flag) == 1:
            return "The register would sign VAT rate 20 as 22. Set field 71 of its table 17 to 2."
    return None
