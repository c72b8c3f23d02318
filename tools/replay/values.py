"""Numbers and times as people and programs write them. What is ambiguous is refused."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

import msgspec

from unknot.replay.trace import BadTrace

Unit = Literal["ns", "us", "ms", "s", "min", "h", "d"]
Mark = Literal[".", ","]

_SPELLINGS = {
    1e-9: "ns nanos nanoseconds",
    1e-6: "us μs usec micros microseconds",
    1e-3: "ms msec millis milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86_400.0: "d day days",
}
UNITS = {word: seconds for seconds, words in _SPELLINGS.items() for word in words.split()}
"""Seconds in a unit, by each of its spellings."""

_MAX_NUMBER = 1e19
_NOT_A_TIME = "is not a time: write 2024-01-31 14:05:09.25, or give --time-format"
_SPACERS = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_ONE_GROUP = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_GROUPS = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_WITH_UNIT = re.compile(r"(.*\d)\s*([^\W\d_]+)")
_IN_PARTS = re.compile(r"(?=\d+[hm])(?:(\d+)h ?)?(?:(\d+)m(?:in)? ?)?(\d+(?:\.\d+)?)s")
_ELAPSED = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_CLOCK = re.compile(
    r"(?:(?P<date>.+?)(?:,? +(?:at )?|T|(?<=/\d{4}):))??"
    r"(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r"\s*(?P<half>[AP]M)?\s*(?:Z|UTC|GMT)?(?P<offset>[+-]\d\d(?::?\d\d)?)?(?: UTC)?",
    re.IGNORECASE,
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)")
_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y", "%d %b %y")
_UNIX_SECONDS = (946_684_800, 4_102_444_800)  # the years 2000 to 2099
_PACKED = re.compile(r"((?:199|20\d)\d{5})(|\d\d|\d{4}|\d{6}(?:\d{3}|[.,]\d+)?)")


class Numbers:
    """Reads one column. `1,234` is taken as a fraction, and is in doubt until `0,5` bears it out.

    `usual` is the decimal mark that needs no such proof in this kind of file.
    """

    def __init__(self, given: Mark | None, usual: Mark | None) -> None:
        self._proven: str | None = given
        self._given, self._usual = given, given or usual
        self._assumed: str | None = None
        self.doubt: str | None = None
        """The first value that still reads two ways."""
        self.all_whole: bool | None = None
        """Whether all its times with no unit, zeros apart, are whole. None if there are none."""

    def count(self, text: str) -> float:
        """A count is whole, so a mark before three digits groups thousands, unless they are 000."""
        if not text.isdigit() and _ONE_GROUP.fullmatch(text) and text[-4] != self._given:
            if text[-4] != self._usual and (text[-4] == "," or not text.endswith("000")):
                return float(text[:-4] + text[-3:])
            if not text.endswith("000"):
                raise ValueError(
                    "must be a whole number: if the dot groups thousands, give --decimal ,"
                )
        if not (value := self.number(text)).is_integer():
            raise ValueError("must be a whole number")
        return value

    def seconds(self, text: str, unit: float | None) -> float:
        if text.startswith("P"):  # ISO 8601, such as PT1.5S
            with suppress(msgspec.ValidationError):
                return msgspec.convert(text, timedelta).total_seconds()
        if text[-1] == "s" and (found := _IN_PARTS.fullmatch(text)):  # as Go writes 1m2.5s
            return _add_up("0", *found.groups("0"))
        if text[-1].isalpha() and (found := _WITH_UNIT.fullmatch(text)):
            if (word := found[2].casefold()) not in UNITS:
                raise ValueError(f"has an unknown unit: use one of {', '.join(get_args(Unit))}")
            return self.number(found[1]) * UNITS[word]
        if ":" in text and (found := _ELAPSED.fullmatch(text)):
            return _add_up(*found.groups("0"))
        if (value := self.number(text)) and unit is None:
            self.all_whole = value.is_integer() and self.all_whole is not False
        return value * (unit or 1.0)

    def number(self, text: str) -> float:
        digits = text if text.isdigit() else self._with_a_dot(_SPACERS.sub("", text))
        value = math.nan
        with suppress(ValueError):
            value = float(digits)
        if not 0 <= value <= _MAX_NUMBER:
            raise ValueError(f"must be a number from 0 to {_MAX_NUMBER:g}")
        return value

    def _with_a_dot(self, text: str) -> str:
        if _ONE_GROUP.fullmatch(text):
            mark = text[-4]
            if self._proven not in (None, mark):
                return text.replace(mark, "")
            if self._proven is None:
                self._agree(mark)
                self._assumed = mark
                self.doubt = self.doubt or (None if mark == self._usual else text)
        elif found := _GROUPS.fullmatch(text):
            self._prove("," if found[1] == "." else ".")
            text = text.replace(found[1], "")
        elif ("," in text) != ("." in text):
            self._prove("," if "," in text else ".")
        return text.replace(",", ".")

    def _prove(self, mark: str) -> None:
        self._agree(mark)
        self._proven, self.doubt = mark, None

    def _agree(self, mark: str) -> None:
        if self._given not in (None, mark):
            raise ValueError(f"does not match --decimal {self._given}")
        if (self._proven or self._assumed) not in (None, mark):
            raise BadTrace("has another decimal mark than the rows above: use one, and --decimal")


def _add_up(*parts: str) -> float:
    days, hours, minutes, seconds = (float(part.replace(",", ".")) for part in parts)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class Clock:
    """Reads one file's starts and ends as seconds. A time with no zone is taken as UTC."""

    def __init__(self, time_format: str | None) -> None:
        self._format = time_format
        self._day_first: bool | None = None
        self._last_date = ("", "")
        self._zoned: bool | None = None

    def seconds(self, numbers: Numbers, text: str, unit: float | None) -> float:
        if self._format is not None:
            try:
                moment = datetime.strptime(re.sub(r"(\.\d{6})\d+", r"\1", text), self._format)
            except (ValueError, re.error):
                raise ValueError(f"does not match --time-format {self._format!r}") from None
        elif ":" not in text and text[8:9] != "T" and text.count("-") + text.count("/") < 2:
            return _from_number(numbers, text, unit)
        else:
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                moment = self._from_words(text)
        if self._zoned not in (None, zoned := moment.tzinfo is not None):
            raise ValueError("and the rows above differ: give every time a zone, or none")
        self._zoned = zoned
        return (moment if zoned else moment.replace(tzinfo=UTC)).timestamp()

    def _from_words(self, text: str) -> datetime:
        if found := _CLOCK.fullmatch(text):
            date, hour = self._date(found["date"]), int(found["hour"])
            if found["half"]:
                hour = hour % 12 + 12 * (found["half"].upper() == "PM")
            zone = found["offset"] or ("Z" if text.upper().endswith(("Z", "UTC", "GMT")) else "")
            with suppress(ValueError):
                return datetime.fromisoformat(f"{date} {hour:02}:{found['rest']}{zone}")
        raise ValueError(_NOT_A_TIME)

    def _date(self, text: str | None) -> str:
        """In ISO form, or empty if it is no date."""
        if text is None:
            raise ValueError("has no date: add one, or give --time-format such as %H:%M:%S.%f")
        if text != self._last_date[0]:
            self._last_date = (text, "")
            for date_format in self._date_formats(text):
                with suppress(ValueError):
                    date = datetime.strptime(re.sub(r"[\s,./-]+", " ", text), date_format).date()
                    self._last_date = (text, date.isoformat())
                    break
        return self._last_date[1]

    def _date_formats(self, text: str) -> tuple[str, ...]:
        if not (found := _DAY_AND_MONTH.fullmatch(text)):
            return _DATES
        first, second = int(found[1]), int(found[3])
        if self._day_first is None and (found[2] == "." or max(first, second) > 12):
            self._day_first = second <= 12
        if self._day_first is None and first != second:
            raise BadTrace(
                "may have the day or the month first: give --time-format, "
                "such as '%d/%m/%Y %H:%M:%S'"
            )
        year = "%Y" if len(found[4]) == 4 else "%y"
        return (f"%d %m {year}" if self._day_first else f"%m %d {year}",)


def _from_number(numbers: Numbers, text: str, unit: float | None) -> float:
    if not any(map(str.isdigit, text)):
        raise ValueError(_NOT_A_TIME)
    if unit is None and not text[-1].isalpha():
        if moment := _packed_date(text):
            return moment.timestamp()
        value = numbers.number(text)
        for _ in ("s", "ms", "us", "ns"):  # Unix time is in this century in only one of them
            if _UNIX_SECONDS[0] <= value < _UNIX_SECONDS[1]:
                return value
            value = round(value / 1000, 6)
    return numbers.seconds(text, unit)


def _packed_date(text: str) -> datetime | None:
    """Such as 20240314130509. As Unix time, in any unit, that would be centuries or decades off."""
    if not (found := _PACKED.fullmatch(text)):
        return None
    date, time = found.groups()
    fraction = time[6:].lstrip(".,") or "0"
    try:
        moment = datetime.fromisoformat(f"{date}T{time[:6]:0<6}.{fraction}Z")
    except ValueError:
        return None
    if len(time) < len("HHMM"):
        date_format = "%Y%m%d%H" if time else "%Y%m%d"
        raise ValueError(f"may be a date: give --time-format {date_format}, or --time-unit")
    return moment
