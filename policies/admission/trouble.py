"""How long an executor stays wary after trouble: twice as long as the trouble lasted.

One hiccup so costs seconds. In an illness each probe that fails lengthens the trouble, so the pause
triples until it is the longest.
"""

import math
from collections.abc import Iterable

LONGEST_PAUSE = 240.0
"""Seconds that leave a minute of the five in which an executor that is well again must open."""
SHORTEST_PAUSE = 5.0

_PAUSE_IN_TROUBLES = 2.0
_GOOD_RUNS_BETWEEN = 100
"""Slow runs that come closer together are one trouble: a budget of 1% could not bear them."""


def pause_after(lasted: float) -> float:
    """The pause after one trouble that `lasted` so many seconds."""
    return min(max(_PAUSE_IN_TROUBLES * lasted, SHORTEST_PAUSE), LONGEST_PAUSE)


def wary_until(newest_first: Iterable[tuple[float, float]], slow: float) -> float:
    """When the pause after a history's `slow` runs ends. Each run is its seconds and its end.

    The pauses of separate troubles add up, so a heavy tail is not taken for a hiccup. It is
    infinite unless there are such runs and their pause is less than the longest.
    """
    later_pauses = pause = 0.0
    last_ended = ended = began = math.inf
    previous = -math.inf
    for place, (seconds, ended_at) in enumerate(newest_first):
        if seconds < slow:
            continue
        if not pause:
            last_ended = ended_at
        if place - previous > _GOOD_RUNS_BETWEEN:
            later_pauses, ended, began = pause, ended_at, math.inf
        previous, began = place, min(began, ended_at - seconds)
        if (pause := later_pauses + pause_after(ended - began)) >= LONGEST_PAUSE:
            return math.inf
    return last_ended + pause
