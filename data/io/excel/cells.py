"""A workbook's cell as the text that a spreadsheet shows, so that it reads as in a CSV file."""

import datetime
from typing import Any

lazy from openpyxl.utils.datetime import from_excel
lazy from openpyxl.utils.escape import unescape

from trueup.data.io.excel.date_formats import format_date
from trueup.data.io.excel.number_formats import UnknownFormat, format_number, format_text
from trueup.data.io.fields import FormattedNumber

# A workbook has only the number of a built-in format. openpyxl lacks the East Asian dates and times, which
# are read in ISO form because they depend on the computer's language, and omits the semicolons of 44.
_BUILT_IN_DATES = {
    **dict.fromkeys((*range(27, 37), *range(50, 59)), "yyyy-mm-dd"),
    32: "hh:mm",
    33: "hh:mm:ss",
}
_BUILT_IN_NUMBERS = {44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'}


def cell_text(cell: Any) -> str:
    """The cell in its number format, or its `plain_text` if the format is not understood."""
    value = cell.value
    if value is None or isinstance(value, bool):
        return plain_text(cell)
    format_id = cell.style_array.numFmtId
    code = _BUILT_IN_NUMBERS.get(format_id, cell.number_format)
    try:
        if isinstance(value, str):
            return format_text(plain_text(cell), code)
        if not isinstance(value, int | float):
            return format_date(value, code)
        if format_id in _BUILT_IN_DATES and code == "General":
            return format_date(from_excel(value, cell.parent.parent.epoch), _BUILT_IN_DATES[format_id])
        text = format_number(value, code)
    except UnknownFormat, OverflowError:
        return plain_text(cell)
    # A spreadsheet keeps 15 digits, so 0.1 + 0.2 ties with 0.3.
    digits = f"{value:.15g}"
    return text if text == digits else FormattedNumber.of(text, float(digits))


def plain_text(cell: Any) -> str:
    """The cell's value with all of its digits, and a date in ISO form."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value * 100:.13g}%" if "%" in cell.number_format else f"{value:.15g}"
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")
