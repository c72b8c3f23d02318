"""A cron expression in a time zone, and the times that it names. It has no clock.

cronsim is given only local times with no zone, and the clock changes are dealt with here. Its own
rule is Debian's, by which an expression whose minute or hour starts with `*` runs a repeated time
twice and a skipped one never.
"""

import difflib
import re
from datetime import datetime, timedelta
from functools import cache
from typing import Final
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

_MAX_LENGTH: Final = 1000
_SHORTHANDS: Final = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * SUN",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_LONG_NAME: Final = re.compile(
    r"\b((MON|TUES|WEDNES|THURS|FRI|SATUR|SUN)DAY|JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY|AUGUST"
    r"|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER)\b"
)
_UP_TO_SUNDAY: Final = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-6])-SUN\b")
_FIELDS: Final = "minute, hour, day of the month, month and day of the week, as in '0 16 * * FRI'"


def checked(cron: object, zone: object) -> tuple[str, str]:
    """The expression and the zone's name, as they are stored."""
    if cron is None:
        raise ValueError("zone has no effect without cron: give both, or leave it out")
    if not isinstance(cron, str):
        raise TypeError(f"cron must be a str such as '0 16 * * FRI', not {type(cron).__name__}")
    if len(cron) > _MAX_LENGTH:
        raise ValueError(f"cron has {len(cron):,} characters, and the limit is {_MAX_LENGTH:,}")
    if zone is None:
        raise ValueError(f"cron={cron!r} needs a zone, as in zone='Europe/Paris' or zone='UTC'")
    name = zone.key if isinstance(zone, ZoneInfo) else zone
    if not isinstance(name, str):
        raise TypeError(f"zone must be a name such as 'UTC', or a ZoneInfo with one, not {zone!r}")
    next_time(cron, name, 0)
    return cron, name


def plain(cron: str) -> str:
    """The expression as cronsim reads it."""
    text = re.sub(" ?, ?", ",", " ".join(cron.upper().split()))
    text = _LONG_NAME.sub(lambda name: name[0][:3], _SHORTHANDS.get(text, text))
    return _UP_TO_SUNDAY.sub(r"\1-7", text)


def next_time(cron: str, zone: str, after: float) -> float:
    """The first of its times after `after`, both in seconds since 1970. Raises `ValueError`."""
    place, fields = zone_named(zone), plain(cron).split()
    if len(fields) != 5:  # a sixth is the second in some dialects, and the year in others
        shorthands = ", ".join(_SHORTHANDS).lower()
        raise ValueError(f"cron={cron!r} must have five fields: {_FIELDS}. Or write {shorthands}")
    for field, unit, most in zip(fields, ("minute", "hour"), (60, 24), strict=False):
        if any(int(step) > most for step in re.findall("/([0-9]+)", field)):
            raise ValueError(
                f"cron={cron!r} has a step of over {most} in its {unit}, which starts again "
                "before that: use `every` for such an interval"
            )
    start = datetime.fromtimestamp(after, place).replace(tzinfo=None, fold=0)
    try:
        for local in CronSim(" ".join(fields), start):
            if (time := _first_at_or_past(local, place)) > after:
                return time
    except CronSimError as error:
        raise ValueError(
            f"cron={cron!r} has a {str(error).lower()}: its fields are the {_FIELDS}"
        ) from None
    raise ValueError(f"cron={cron!r} never fires: no date fits all of its fields")


def zone_named(name: str) -> ZoneInfo:
    if name not in (known := _zone_names()):
        close = difflib.get_close_matches(name[:100].title(), known, n=1, cutoff=0.5)
        example = close[0] if close else "Europe/Paris"
        raise ValueError(f"zone={name!r} is not a known time zone: write one such as {example!r}")
    return ZoneInfo(name)


@cache
def _zone_names() -> frozenset[str]:
    """`ZoneInfo` also opens names that another machine would not, or would read differently."""
    return frozenset(available_timezones() - {"localtime"})


def _first_at_or_past(local: datetime, place: ZoneInfo) -> float:
    """When the zone's clocks first show this time, or jump over it."""
    while True:
        time = local.replace(tzinfo=place, fold=0).timestamp()
        if datetime.fromtimestamp(time, place).replace(tzinfo=None) == local:
            return time
        local += timedelta(minutes=1)
