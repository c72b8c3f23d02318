"""Owns the pace of probes: tasks that are let in although their history says they would miss.

An estimate that refused everything would never learn better. So a pause between probes never lasts
more than `LONGEST_PAUSE`, and it ends sooner once the refused tasks have paid for one more miss.
"""

import math
from collections import deque

from msgspec import Struct

LONGEST_PAUSE = 240.0
"""From the start of the run that failed, which leaves a minute of the five that are promised."""
SHARE_OF_BUDGET = 0.5
"""How much of an error budget may be spent on probes."""

_LEAST_PAUSE = 30.0
_FAILURES_KEPT = 16
_NEARLY = 0.99
_MANY_FAILURES = 2
_FAR_MORE_TIME = 2.0
_FAR_SMALLER_IN_CLASSES = 3
_FRESH_RUNS, _FRESH_FOR = 5, 180.0


class _Run(Struct, frozen=True):
    size: int
    seconds: float
    counts_until: float

    def speaks_against(self, size: int, allowed: float) -> bool:
        """A run says nothing of a smaller task, or of one that has more time than the run took."""
        return self.size <= size and self.seconds >= _NEARLY * allowed

    def is_like(self, size: int, allowed: float) -> bool:
        """Whether a task is neither far smaller than this run, nor has far more time."""
        return (
            size > self.size - _FAR_SMALLER_IN_CLASSES and allowed < _FAR_MORE_TIME * self.seconds
        )


class Probes:
    """For one method."""

    def __init__(self) -> None:
        self._latest: dict[int | None, _Run] = {}
        """By size class."""
        self._failed: deque[_Run] = deque(maxlen=_FAILURES_KEPT)
        self._misses_earned = 0.0
        self._others_ended: dict[int | None, deque[float]] = {}
        """When the last few runs that were not probes ended, by size class."""

    def note_run(
        self, size: int | None, seconds: float, now: float, *, is_probe: bool, missed: bool
    ) -> None:
        run = _Run(size or 0, seconds, now + max(LONGEST_PAUSE - seconds, _LEAST_PAUSE))
        self._latest[size] = run
        if not is_probe:
            for key in (None,) if size is None else (None, size):
                self._others_ended.setdefault(key, deque(maxlen=_FRESH_RUNS)).append(now)
        elif missed:
            self._failed.append(run)
            self._misses_earned = max(min(self._misses_earned, 1.0) - 1, -_FAILURES_KEPT)

    def note_refusal(self, budget: float) -> None:
        self._misses_earned += SHARE_OF_BUDGET * budget
        if self._misses_earned >= 1:
            self._misses_earned = 0.0
            self._latest.clear()
            self._failed.clear()

    def needless_until(self, size: int | None) -> float:
        """While other runs keep a history fresh, a probe would teach nothing more."""
        ended = self._others_ended.get(size) or deque()
        return ended[0] + _FRESH_FOR if len(ended) == _FRESH_RUNS else -math.inf

    def paused_until(self, size: int | None, allowed: float, *, usually_fits: bool) -> float:
        """Where a mean run does not fit either, the latest run counts like a failed probe."""
        runs = self._failed if usually_fits else [*self._failed, *self._latest.values()]
        against = (run.counts_until for run in runs if run.speaks_against(size or 0, allowed))
        # Or else each task that is a little easier than the last would be tried in its turn.
        alike = sorted(run.counts_until for run in self._failed if run.is_like(size or 0, allowed))
        return max([*against, *alike[: 1 - _MANY_FAILURES]], default=-math.inf)
