"""Numbers in Excel's number formats, such as `$#,##0.00;($#,##0.00)` (ECMA-376, part 1, 18.8.31).

A workbook does not say which separators its author saw, so they are the point and the comma of English.
"""

import functools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

# The tokens of one part of a format. Semicolons divide the parts for positive, negative, zero and text.
Section = tuple[str, ...]

_TOKEN = re.compile(
    r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|a{3,4}|.', re.IGNORECASE | re.DOTALL
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
# The digit placeholders, and what each shows where the number has no digit.
_PADDING = {"0": "0", "?": " ", "#": ""}
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)  # Excel rounds 2.5 to 3


class UnknownFormat(Exception):
    """The format does not say what is shown, or uses other numerals, calendars or languages."""


def format_number(value: float, code: str) -> str:
    number = Decimal(f"{value:.15g}")
    if not number.is_finite():
        raise UnknownFormat
    section, signed = _section_for(number, code)
    lowered = [token.lower() for token in section]
    if not section and ";" in code:
        return ""
    if "general" in lowered or "@" in lowered or not section:
        digits = f"{abs(value):.15g}"
        pieces = [digits if token.lower() in ("general", "@") else literal(token) for token in section or "@"]
        text = "".join(pieces)
    elif "e+" in lowered or "e-" in lowered:
        text = _scientific(abs(number), section)
    elif "/" in section and _count_placeholders(section):
        text = _fraction(abs(number), section)
    else:
        text = _decimal(abs(number), section)
    # What rounds to zero has no sign.
    negative = signed and number < 0 and re.search("[1-9]", text)
    return "-" + text.strip() if negative else text.strip()


def format_text(text: str, code: str) -> str:
    """Text with what the format puts around it, as `@" kg"` does."""
    section = sections_of(code)[-1]
    if "@" not in section:
        return text
    return "".join(text if token == "@" else literal(token) for token in section)


@functools.lru_cache(maxsize=1024)
def sections_of(code: str) -> tuple[Section, ...]:
    sections: list[list[str]] = [[]]
    # Korean and Japanese Excel have their own names for General.
    for token in _TOKEN.findall(re.sub("G/(표준|標準)", "General", code)):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return tuple(map(tuple, sections))


def literal(token: str) -> str:
    """The text that a token other than a placeholder shows. Colours, conditions and fills show nothing."""
    if token.lower().startswith(("[dbnum", "[natnum")):
        raise UnknownFormat
    if token.startswith("[$"):  # a currency and a locale, as in [$₩-412]
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "*")):
        return ""
    if token.startswith("_"):  # a space as wide as the next character
        return " "
    if token.startswith('"'):
        return token[1:-1]
    return token.removeprefix("\\")


def _section_for(number: Decimal, code: str) -> tuple[Section, bool]:
    """The section that shows the number, and whether a minus sign has to be added to it."""
    sections = sections_of(code)[:3]
    if len(sections) > 1 and "@" in sections[-1]:
        sections = sections[:-1]
    # These apply to a section that states no condition. The last section takes all the other numbers.
    default_conditions = [(">=", "0")] if len(sections) == 2 else [(">", "0"), ("<", "0")]
    for index, section in enumerate(sections):
        stated = next(filter(None, map(_CONDITION.fullmatch, section)), None)
        if not stated and index == len(sections) - 1:
            conditional = any(map(_CONDITION.fullmatch, sections[0]))
            # Without conditions, the second section is for negative numbers and writes their sign itself.
            return section, index != 1 or conditional
        comparison, bound = stated.groups() if stated else default_conditions[index]
        if _COMPARISONS[comparison](number, Decimal(bound)):
            only_negatives = comparison in ("<", "<=", "=") and Decimal(bound) <= 0
            return section, not only_negatives
    raise UnknownFormat


def _count_placeholders(tokens: Section) -> int:
    return sum(token in _PADDING for token in tokens)


def _split(tokens: Section, separator: str) -> tuple[Section, Section]:
    """The tokens before and after the first separator."""
    index = tokens.index(separator) if separator in tokens else len(tokens)
    return tokens[:index], tokens[index + 1 :]


def _rounded(number: Decimal, decimals: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), context=_ROUNDING)


def _decimal(number: Decimal, section: Section) -> str:
    number *= 100 ** section.count("%")
    kept: list[str] = []
    grouped = False
    for index, token in enumerate(section):
        follows_digit = bool(kept) and kept[-1] in (*_PADDING, ".")
        if token != "," or not follows_digit:
            kept.append(token)
        elif _count_placeholders(section[index + 1 : index + 2]):
            grouped = True
        else:  # a comma after the digits divides by a thousand
            number /= 1000
    if not _count_placeholders(section):
        return "".join(map(literal, section))
    before, after = _split(tuple(kept), ".")
    whole, _, decimals = f"{_rounded(number, _count_placeholders(after)):f}".partition(".")
    point = "." if "." in section else ""
    return _whole_part(whole.lstrip("0"), before, grouped) + point + _decimal_part(decimals, after)


def _whole_part(digits: str, tokens: Section, grouped: bool = False) -> str:
    """Fill the placeholders from the right. The first one takes all the digits that remain."""
    placeholders_left = _count_placeholders(tokens)
    if not placeholders_left:
        return "".join(map(literal, tokens)) + digits
    backwards: list[str] = []
    digits_written = 0
    for token in reversed(tokens):
        if token not in _PADDING:
            backwards.append(literal(token))
            continue
        placeholders_left -= 1
        taken = digits[-1:] if placeholders_left else digits
        digits = digits.removesuffix(taken)
        for digit in reversed(taken or _PADDING[token]):
            if grouped and digits_written and digits_written % 3 == 0 and digit != " ":
                backwards.append(",")
            backwards.append(digit)
            digits_written += 1
    return "".join(reversed(backwards))


def _decimal_part(digits: str, tokens: Section) -> str:
    significant = iter(digits.rstrip("0"))
    return "".join(
        next(significant, _PADDING[token]) if token in _PADDING else literal(token) for token in tokens
    )


def _scientific(number: Decimal, section: Section) -> str:
    mark = next(token for token in section if token.lower() in ("e+", "e-"))
    mantissa, power = _split(section, mark)
    before, after = _split(mantissa, ".")
    step = max(_count_placeholders(before), 1)  # ##0.0E+0 keeps to multiples of three
    exponent = number.adjusted() // step * step if number else 0
    if _rounded(number.scaleb(-exponent), _count_placeholders(after)) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else mark[1].strip("-")
    mantissa_text = _decimal(number.scaleb(-exponent), mantissa)
    exponent_text = _whole_part(str(abs(exponent)), power)
    return mantissa_text + mark[0] + sign + exponent_text


def _fraction(number: Decimal, section: Section) -> str:
    """Format a fraction such as `# ?/?` or `?/8`, without the spaces that align them in a column."""
    pattern = "".join(token if token in _PADDING else literal(token) for token in section)
    parts = re.fullmatch(r"([^#?0]*)([#?0,]+ +)?[#?0]+ */ *([1-9]\d*|[#?0]+)(.*)", pattern)
    if not parts:
        raise UnknownFormat
    prefix, mixed, denominator_pattern, ending = parts.groups()
    if denominator_pattern[0] in _PADDING:
        numerator, denominator = (
            Fraction(number).limit_denominator(10 ** len(denominator_pattern) - 1).as_integer_ratio()
        )
    else:
        denominator = int(denominator_pattern)
        numerator = int(_rounded(number * denominator, 0))
    whole, rest = divmod(numerator, denominator)
    if mixed and not rest:
        return f"{prefix}{whole}{ending}"
    if mixed and whole:
        return f"{prefix}{whole} {rest}/{denominator}{ending}"
    return f"{prefix}{numerator}/{denominator}{ending}"
