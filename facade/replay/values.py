"""Numbers and times as people and programs write them. What is ambiguous is refused."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec

from unknot.replay.trace import BadTrace

Unit = Literal["ns", "us", "ms", "s", "min", "h", "d"]
Mark = Literal[".", ","]

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}
_SPELLINGS = {
    "ns": "nanos nanoseconds",
    "us": "μs usec micros microseconds",
    "ms": "msec millis milliseconds",
    "s": "sec secs second seconds",
    "min": "mins minute minutes",
    "h": "hr hrs hour hours",
    "d": "day days",
}
UNITS = {
    word: SECONDS[unit] for unit, words in _SPELLINGS.items() for word in [unit, *words.split()]
}
"""Seconds in a unit, by each of its spellings."""

_MAX_NUMBER = 1e19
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
_LATEST_UNIX_SECONDS = 1e11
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

    def seconds(self, text: str, unit: float) -> float:
        if text.startswith("P"):  # ISO 8601, such as PT1.5S
            with suppress(msgspec.ValidationError):
                return msgspec.convert(text, timedelta).total_seconds()
        if text[-1] == "s" and (found := _IN_PARTS.fullmatch(text)):  # as Go writes 1m2.5s
            return _add_up("0", *found.groups("0"))
        if text[-1].isalpha() and (found := _WITH_UNIT.fullmatch(text)):
            return self.number(found[1]) * _unit(found[2])
        if ":" in text and (found := _ELAPSED.fullmatch(text)):
            return _add_up(*found.groups("0"))
        return self.number(text) * unit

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


def _unit(word: str) -> float:
    if (seconds := UNITS.get(word.casefold())) is None:
        raise ValueError(f"has an unknown unit: use one of {', '.join(SECONDS)}")
    return seconds


class Clock:
    """Reads one file's arrival times as seconds. A time with no zone is taken as UTC."""

    def __init__(self, numbers: Numbers, unit: float | None, time_format: str | None) -> None:
        self._numbers, self._unit, self._format = numbers, unit, time_format
        self._day_first: bool | None = None
        self._last_date = ("", "")
        self._zoned: bool | None = None
        self._packed: bool | None = None if unit is None else False

    def in_unit(self, unit: float | None) -> "Clock":
        """For a second column. In one unit they share a clock, and so must agree on zones."""
        return self if unit == self._unit else Clock(self._numbers, unit, self._format)

    def seconds(self, text: str) -> float:
        if self._format is not None:
            try:
                moment = datetime.strptime(re.sub(r"(\.\d{6})\d+", r"\1", text), self._format)
            except (ValueError, re.error):
                raise ValueError(f"does not match --time-format {self._format!r}") from None
        elif ":" not in text and text[8:9] != "T" and text.count("-") + text.count("/") < 2:
            return self._from_number(text)
        else:
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                moment = self._from_words(text)
        if self._zoned not in (None, zoned := moment.tzinfo is not None):
            raise ValueError("and the rows above differ: give every time a zone, or none")
        self._zoned = zoned
        return (moment if zoned else moment.replace(tzinfo=UTC)).timestamp()

    def _from_number(self, text: str) -> float:
        if not any(map(str.isdigit, text)):
            raise _not_a_time()
        if self._packed is not False:  # the first row decides: a later number may look like a date
            moment = _packed_date(text)
            if self._packed is None:
                self._packed = moment is not None
            if moment is not None:
                return moment.timestamp()
            if self._packed:
                raise ValueError("is not a date like those above: for numbers, give --time-unit")
        value = self._numbers.seconds(text, self._unit or 1.0)
        while self._unit is None and value > _LATEST_UNIX_SECONDS:  # Unix time in a finer unit
            value = round(value / 1000, 6)
        return value

    def _from_words(self, text: str) -> datetime:
        if found := _CLOCK.fullmatch(text):
            date, hour = self._date(found["date"]), int(found["hour"])
            if found["half"]:
                hour = hour % 12 + 12 * (found["half"].upper() == "PM")
            zone = found["offset"] or ("Z" if text.upper().endswith(("Z", "UTC", "GMT")) else "")
            with suppress(ValueError):
                return datetime.fromisoformat(f"{date} {hour:02}:{found['rest']}{zone}")
        raise _not_a_time()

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


def _not_a_time() -> ValueError:
    return ValueError("is not a time: write 2024-01-31 14:05:09.25, or give --time-format")
