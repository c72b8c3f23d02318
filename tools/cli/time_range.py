"""`--since` and `--until`: which stretch of the journals to show."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta

from unknot.cli.output import BadInput

_OFFSET = re.compile(r"(\d+(?:\.\d+)?) ?(s|m|min|h|d)")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")


@dataclass(frozen=True)
class TimeRange:
    """The stretch that the user asked for. Call it with the journals' first and last times."""

    since: str | None
    until: str | None

    def __call__(self, first: float, last: float) -> tuple[float, float]:
        """Takes and returns Unix times: the journals' ends, and the stretch within them."""
        since = first if self.since is None else _instant("--since", self.since, first, last)
        until = last if self.until is None else _instant("--until", self.until, first, last)
        if since > last or until < first:
            raise BadInput(
                f"the journals hold nothing in that range: they run from {_spelled(first)} "
                f"to {_spelled(last)}"
            )
        if since > until:
            raise BadInput(f"--since ({_spelled(since)}) is after --until ({_spelled(until)})")
        return max(first, since), min(last, until)


def _instant(option: str, text: str, first: float, last: float) -> float:
    text = text.strip()
    if offset := _OFFSET.fullmatch(text.lower()):
        return first + float(offset[1]) * _SECONDS[offset[2]]
    try:
        if not _TIME_OF_DAY.fullmatch(text):
            return datetime.fromisoformat(text.upper()).timestamp()
        of_day = time.fromisoformat(text.upper() if text[2] == ":" else f"0{text.upper()}")
    except ValueError:
        raise BadInput(
            f"{option} cannot be {text!r}: write a time such as 14:05 or 2026-03-01T14:05+01:00, "
            "or how far into the journals, such as 90s, 10m or 2h"
        ) from None
    day = datetime.fromtimestamp(first, of_day.tzinfo).date()
    instants = [datetime.combine(day + timedelta(days), of_day).timestamp() for days in range(3)]
    if sum(first <= each <= last for each in instants) > 1:
        raise BadInput(f"the journals pass {text} on more than one day: give {option} a date too")
    return min(instants, key=lambda each: max(first - each, each - last))


def _spelled(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")
