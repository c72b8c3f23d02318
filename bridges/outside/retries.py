"""When a request to an outside party that can safely be repeated is tried again."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Final

from unknot.core.backoff import backoff

RETRY_SECONDS: Final = 10.0
"""How long tries go on after the first failure, where giving up loses no work."""
POLL_RETRY_SECONDS: Final = 30.0
"""The same for the polls of a running task, which is cancelled if they are given up."""
ASKED_SECONDS: Final = 300.0
"""The same for either, while the party says with `Retry-After` when to come back."""
_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 2.0


class Retries:
    """The back-off through one run of failures. Times are those of the loop's clock."""

    def __init__(self, *, polls: bool = False) -> None:
        self._seconds = POLL_RETRY_SECONDS if polls else RETRY_SECONDS
        self._since: float | None = None

    def next_try(self, not_before: float | None) -> float:
        """Note a failure, and say when to try again. `not_before` is the party's own wish."""
        now = asyncio.get_running_loop().time()
        self._since = now if self._since is None else self._since
        # As long as all the time since the first failure, so that the pauses double.
        pause = backoff(now - self._since, _LONGEST_PAUSE, least=_FIRST_PAUSE, doublings=0)
        return max(now + pause, not_before or now)

    async def pause(self, not_before: float | None, closed: asyncio.Event) -> bool:
        """Wait for the next try. False if it would be past the bound, or once `closed` is set."""
        due = self.next_try(not_before)
        assert self._since is not None
        if due - self._since > (self._seconds if not_before is None else ASKED_SECONDS):
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(due):
                await closed.wait()
        return not closed.is_set()


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response's `Retry-After` asks for. None if it has no valid one."""
    value = headers.get("retry-after", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    if (then := _date(value)) is None:
        return None
    # By the party's own clock, which may differ from ours.
    return max(0.0, (then - (_date(headers.get("date", "")) or datetime.now(UTC))).total_seconds())


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
