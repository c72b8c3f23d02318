"""What lets domains name a wait, and date a chain, to each other. A federation has one of each."""

import hashlib
import itertools
import secrets
import time
from collections.abc import Iterator

from unknot.core.recovery import MAX_CLOCK_DIFFERENCE, MAX_UNIX_TIME

_KEY_DIGITS = 24
_KEYS_PER_BATCH = 64


def random_keys(secret: bytes | None = None) -> Iterator[str]:
    """Keys that cannot be guessed from earlier ones. One `secret` always gives the same keys."""
    secret = secret or secrets.token_bytes(32)
    size = _KEY_DIGITS * _KEYS_PER_BATCH
    for batch in itertools.count():
        digits = hashlib.shake_128(secret + batch.to_bytes(8)).hexdigest(size // 2)
        yield from [digits[at : at + _KEY_DIGITS] for at in range(0, size, _KEY_DIGITS)]


class UnixClock:
    """Turns times of the event loop into microseconds of Unix time, and back.

    A chain's age is a little short each time that it crosses a link, so domains could disagree on
    which of two chains is older. The time at which it began is the same everywhere.
    """

    def __init__(self, loop_time: float) -> None:
        self._offset = time.time_ns() // 1000 - round(loop_time * 1e6)

    def stamp(self, loop_time: float) -> int:
        stamp = self._offset + round(loop_time * 1e6)
        return stamp if 0 <= stamp <= MAX_UNIX_TIME else 0

    def born(self, stamp: int | None, by_age: float) -> float:
        """When a chain began. Its age decides if it has no stamp, or the sender's clock is off."""
        if stamp is None:
            return by_age
        by_stamp = (stamp - self._offset) / 1e6
        return by_stamp if abs(by_stamp - by_age) <= MAX_CLOCK_DIFFERENCE else by_age
