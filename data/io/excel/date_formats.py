"""Dates, times and durations in Excel's number formats, such as `d mmm yyyy h:mm AM/PM`."""

import calendar
import re
from datetime import date, datetime, time, timedelta

from trueup.data.io.excel.number_formats import Section, UnknownFormat, literal, sections_of

# These stand for whatever form the reader's computer is set to: two built-in formats, and four tags.
_SYSTEM_FORMATS = re.compile(r"^mm-dd-yy$|^m/d/yy h:mm$|\[\$-(f[48]00|x-sysdate|x-systime)\]", re.IGNORECASE)
_LOCALE = re.compile(r"\[\$[^\]-]*-([^\]]+)\]")
_ENGLISH = re.compile(r"[0-9a-f]{1,2}09|en(-.*)?")
_KOREAN = re.compile(r"0?412|ko(-.*)?")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DAY_ZERO = datetime(1899, 12, 30)


def format_date(value: date | time | timedelta, code: str) -> str:
    section = sections_of(code)[0]
    tokens = [token.lower() for token in section]
    eras = {"e", "g", "b"}
    if _SYSTEM_FORMATS.search(code) or eras & set(tokens) or "general" in tokens:
        raise UnknownFormat
    moment = _rounded(_as_datetime(value), decimals=min(tokens.count("0"), 3))
    if isinstance(value, timedelta) and value < timedelta(0):
        raise UnknownFormat
    locale = _LOCALE.search(code.lower())
    language = locale[1] if locale else "en"
    twelve_hours = "am/pm" in tokens or "a/p" in tokens
    decimals = iter(f"{moment.microsecond:06}")
    pieces = []
    for index, token in enumerate(tokens):
        if _ELAPSED.fullmatch(token):
            elapsed = (moment - _DAY_ZERO) // timedelta(seconds=_SECONDS[token[1]])
            piece = str(elapsed).zfill(len(token) - 2)
        elif token in ("am/pm", "a/p") or re.fullmatch("m{3,}|d{3,}|a{3,}", token):
            piece = _name(moment, token, language)
        elif token[0] == "y":
            piece = str(moment.year) if len(token) > 2 else f"{moment.year % 100:02}"
        elif token[0] in "mdhs":
            number = _number(moment, section, index, twelve_hours=twelve_hours)
            piece = str(number).zfill(min(len(token), 2))
        elif token == "0":
            piece = next(decimals, "0")
        else:
            piece = literal(section[index])
        pieces.append(piece)
    return "".join(pieces).strip()


def _as_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, timedelta):
        return _DAY_ZERO + value
    if isinstance(value, time):
        return datetime.combine(_DAY_ZERO, value)
    return value if isinstance(value, datetime) else datetime.combine(value, time())


def _rounded(moment: datetime, decimals: int) -> datetime:
    """Round to that many decimals of a second."""
    step = 10 ** (6 - decimals)
    microseconds = (moment.microsecond + step // 2) // step * step
    return moment.replace(microsecond=0) + timedelta(microseconds=microseconds)


def _number(moment: datetime, section: Section, index: int, *, twelve_hours: bool) -> int:
    """The month, day, hour, minute or second that the token at `index` stands for."""
    match section[index][0].lower():
        case "m":
            return moment.minute if _means_minutes(section, index) else moment.month
        case "d":
            return moment.day
        case "h" if twelve_hours:
            return moment.hour % 12 or 12
        case "h":
            return moment.hour
        case _:
            return moment.second


def _means_minutes(section: Section, index: int) -> bool:
    """`m` is the month, except right after the hours or right before the seconds."""

    def units(tokens: Section) -> str:
        matches = (re.fullmatch(r"\[?([ymdhs])\1*\]?", token.lower()) for token in tokens)
        return "".join(match[1] for match in matches if match)

    return units(section[:index]).endswith("h") or units(section[index + 1 :]).startswith("s")


def _name(moment: datetime, token: str, language: str) -> str:
    """The name of the month, the weekday or the half of the day, in English or Korean."""
    afternoon = moment.hour >= 12
    # "aaa" is the weekday of East Asian versions of Excel, which add no tag for their own language.
    if _KOREAN.fullmatch(language) or (token.startswith("aaa") and language == "en"):
        if "/" in token:
            return "오후" if afternoon else "오전"
        if token[0] == "m":
            return f"{moment.month}월" if len(token) == 4 else str(moment.month)
        return "월화수목금토일"[moment.weekday()] + ("요일" if len(token) > 3 else "")
    if not _ENGLISH.fullmatch(language):
        raise UnknownFormat
    if "/" in token:
        return token.upper().split("/")[afternoon]
    # The enums' names are English whatever the locale.
    named = calendar.Month(moment.month) if token[0] == "m" else calendar.Day(moment.weekday())
    if token == "mmmmm":
        return named.name[0]
    return named.name.title()[:3] if len(token) == 3 else named.name.title()
