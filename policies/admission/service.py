"""Owns the histories of how long work took, and the estimates that are drawn from them.

A history holds at most `HISTORY` runs. A run that was cut short counts as longer than it lasted.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Container, Iterator
from itertools import accumulate
from statistics import fmean

from unknot.policies.admission.spells import find_spell
from unknot.policies.admission.trouble import SHORTEST_PAUSE, pause_after, wary_until

HISTORY = 1024
COLD_BELOW = 20
OWN_ESTIMATE_FROM = 100
"""A size class uses its method's pool until it has this many samples."""
SPELL_IS_OVER_AFTER = 120.0
"""The most seconds until a spell counts as over. A short spell is over when its pause is."""

_LOOK_FOR_SPELLS_EVERY = 30.0
_LOOK_IN_MEDIANS = 10
"""Quick work is looked at more often, so that a short spell is not kept for want of a look."""
_SPELL_SLOWER_BY = 1.5
_QUIET_SECONDS, _QUIET_RUNS = 240.0, 12
_SLOW_RUNS_FOR_A_GAP, _QUIET_IN_GAPS, _QUIET_RUNS_ENOUGH = 3, 3, 200
_QUIET_SHARE = 1 / 3
_QUIET_SPREAD = 5.0
"""A quiet time's longest run is within this share of the deadline, and this many times its mean.
A heavy tail seldom looks so."""
_QUIET_KEEPS = 2.0
"""Runs of up to this many times a quiet time's longest stay in the history."""
_RELAPSE_WITHIN = 3600.0
_LARGEST_CLASS = 62
_DRIFT_WEIGHT = 1 / 32
_NOISE_WEIGHT = 1 / 128
_DRIFT_FADES_IN_MEANS = 30
_OUTLIER_IN_MEANS = 5
_CUT_SHORT_STRETCH = 1.001
"""A run that was cut at its deadline must not look as if it had just met it."""


class Durations:
    """The last `HISTORY` service times of one kind of work."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self.latest = 0.0
        self.latest_ended_at = -math.inf
        self._recent: deque[float] = deque(maxlen=HISTORY)
        self._lasted: deque[float] = deque(maxlen=HISTORY)
        """Without what is added to runs that were cut short, which would look like a spell."""
        self._ended_at: deque[float] = deque(maxlen=HISTORY)
        self._sorted: list[float] = []
        self._sums = [0.0]
        self._unsorted = 0
        self._looked_at = self._trusted_at = -math.inf
        self._quiet_runs_needed = _QUIET_RUNS

    def add(self, seconds: float, lasted: float, now: float) -> None:
        self.latest, self.latest_ended_at = seconds, now
        self._recent.append(seconds)
        self._lasted.append(lasted)
        self._ended_at.append(now)
        self.count = len(self._recent)
        self._unsorted += 1
        if self._unsorted * 32 >= self.count:  # sorting for each sample would cost ten calls
            self._sort()

    def forget_spell(self, now: float) -> int:
        """Drop a slow spell that is over. Returns how many runs were dropped."""
        if now - self._looked_at < self.between_looks():
            return 0
        self._looked_at = now
        old = bisect_right(self._ended_at, now - SHORTEST_PAUSE)
        lasted, ended_at = list(self._lasted), list(self._ended_at)

        def is_over(first: int, last: int) -> bool:
            pause = pause_after(ended_at[last] - ended_at[first] + lasted[first])
            return now - ended_at[last] >= min(pause, SPELL_IS_OVER_AFTER)

        if not old or (spell := find_spell(lasted, old, is_over)) is None:
            return 0
        runs = list(self._recent)
        during, since = fmean(runs[spell.start : spell.stop]), fmean(runs[spell.stop :])
        return self._drop(spell) if during > _SPELL_SLOWER_BY * since else 0

    def between_looks(self) -> float:
        often = max(_LOOK_IN_MEDIANS * self.quantile(0.5), SHORTEST_PAUSE)
        return min(often, _LOOK_FOR_SPELLS_EVERY)

    def wary_until(self, slow: float) -> float:
        """When the pause after the runs of `slow` seconds or more ends, if it is a short one."""
        return wary_until(self._newest_first(), slow)

    def longest_of_quiet_time(self, allowed: float, now: float) -> float | None:
        """The longest of the recent runs, if each of them took a small part of `allowed`.

        A short quiet time is enough once the pause after the runs that it would drop is over.
        """
        if now - self._trusted_at > _RELAPSE_WITHIN:
            self._quiet_runs_needed = _QUIET_RUNS
        if self._may_be_between_slow_runs(allowed):
            return None
        longest = self._longest_if_quiet(SHORTEST_PAUSE, allowed, now)
        if longest is not None and now >= self.wary_until(_QUIET_KEEPS * longest):
            return longest
        return self._longest_if_quiet(_QUIET_SECONDS, allowed, now)

    def note_trusted(self, now: float) -> None:
        """If slow runs come back after all, the next quiet time must be twice as long."""
        self._trusted_at = now
        self._quiet_runs_needed *= 2

    def forget_longer_than(self, seconds: float) -> int:
        return self._drop({place for place, run in enumerate(self._recent) if run > seconds})

    def quantile(self, share: float) -> float:
        values = self._sorted
        return values[min(int(share * len(values)), len(values) - 1)] if values else 0.0

    def share_over(self, seconds: float) -> float:
        values = self._sorted
        return 1 - bisect_right(values, seconds) / len(values) if values else 0.0

    def remaining(self, age: float) -> float:
        """E[S − age | S > age]. Past all experience, a run is expected to take a mean more."""
        values = self._sorted
        shorter = bisect_right(values, age)
        if shorter == len(values):
            return self.mean
        return (self._sums[-1] - self._sums[shorter]) / (len(values) - shorter) - age

    def _may_be_between_slow_runs(self, allowed: float) -> bool:
        """Where one run in 50 has hung, a dozen quick ones prove nothing."""
        slow = [place for place, run in enumerate(self._recent) if run >= allowed]
        if len(slow) < _SLOW_RUNS_FOR_A_GAP:
            return False
        gap = (slow[-1] - slow[0]) / (len(slow) - 1)
        return self.count - slow[-1] < min(_QUIET_IN_GAPS * gap, _QUIET_RUNS_ENOUGH)

    def _longest_if_quiet(self, window: float, allowed: float, now: float) -> float | None:
        longest = total = 0.0
        for seen, (seconds, ended_at) in enumerate(self._newest_first()):
            if seen >= self._quiet_runs_needed and now - ended_at > window:
                return longest if longest * seen <= _QUIET_SPREAD * total else None
            total += seconds
            if (longest := max(longest, seconds)) > _QUIET_SHARE * allowed:
                break
        return None

    def _newest_first(self) -> Iterator[tuple[float, float]]:
        return zip(reversed(self._recent), reversed(self._ended_at), strict=True)

    def _drop(self, places: Container[int]) -> int:
        before = self.count
        for column in (self._recent, self._lasted, self._ended_at):
            kept = [value for place, value in enumerate(column) if place not in places]
            column.clear()
            column.extend(kept)
        self.count = len(self._recent)
        self._sort()
        return before - self.count

    def _sort(self) -> None:
        self._unsorted = 0
        self._sorted = sorted(self._recent)
        self._sums = list(accumulate(self._sorted, initial=0.0))
        self.mean = self._sums[-1] / max(1, self.count)


def size_class(size: float | None) -> int | None:
    """The class of a task's size. Sizes within one power of two are one kind of work."""
    if size is None:
        return None
    return min(math.frexp(size)[1], _LARGEST_CLASS) if size >= 1 else 0


class ServiceModel:
    """A history for each method (its pool), and one for each of the method's size classes."""

    def __init__(self) -> None:
        # Bounded by the actor's handlers times the size classes.
        self._kinds: dict[tuple[str, int | None], Durations] = {}
        self.mean = 0.0
        """Of recent work of every kind."""
        self._slowness = 1.0
        """Recent runs over their own kind's mean, so that a long kind does not drown the rest."""
        self._variance = 0.0
        self._updated = 0.0

    def pool(self, method: str) -> Durations:
        return self.kind(method, None)

    def kind(self, method: str, size: int | None) -> Durations:
        key = (method, size)
        return self._kinds.get(key) or self._kinds.setdefault(key, Durations())

    def estimate(self, method: str, size: int | None) -> Durations:
        return estimate(self.pool(method), self.kind(method, size))

    def drift(self, now: float) -> float:
        """How much slower than its history work has been of late, beyond noise; never below 1."""
        excess = self._slowness - 1.0 - math.sqrt(self._variance * _DRIFT_WEIGHT / 2)
        return 1.0 + excess * self._fading(now) if excess > 0 else 1.0

    def learn(
        self, method: str, size: int | None, seconds: float, now: float, *, cut_short: bool
    ) -> int:
        """Add a run. Returns how many runs of a slow spell this let it forget."""
        pool, kind = self.pool(method), self.kind(method, size)
        known, lasted = estimate(pool, kind), seconds
        if cut_short:
            seconds *= _CUT_SHORT_STRETCH
            if seconds < known.quantile(1.0):
                seconds += known.remaining(seconds)
        if expected := known.mean or seconds:
            if self._slowness > 1:
                self._slowness = 1.0 + (self._slowness - 1.0) * self._fading(now)
            surprise = min(seconds / expected, _OUTLIER_IN_MEANS) - self._slowness
            self._slowness += _DRIFT_WEIGHT * surprise
            self._variance += _NOISE_WEIGHT * (surprise**2 - self._variance)
            self.mean += (_DRIFT_WEIGHT if self.mean else 1.0) * (expected - self.mean)
            self._updated = now
        pool.add(seconds, lasted, now)
        if kind is not pool:
            kind.add(seconds, lasted, now)
        return self._forget_spell(pool, kind, now)

    def age(self, method: str, size: int | None, now: float) -> int:
        """Forget a spell that has grown old since the last run. Returns how many runs it had."""
        if now - (pool := self.pool(method)).latest_ended_at < pool.between_looks():
            return 0
        return self._forget_spell(pool, self.kind(method, size), now)

    def trust_quiet_time(self, method: str, size: int | None, allowed: float, now: float) -> bool:
        """Forget the slow runs that hold a task back, if the method has long been far quicker.

        It covers what `find_spell` cannot prove: few runs, or several spells in one history.
        """
        pool, kind = self.pool(method), self.kind(method, size)
        if not estimate(pool, kind).share_over(allowed):
            return False
        if (longest := pool.longest_of_quiet_time(allowed, now)) is None:
            return False
        if pool.forget_longer_than(_QUIET_KEEPS * longest):  # none, if another size has shown it
            pool.note_trusted(now)
        kind.forget_longer_than(_QUIET_KEEPS * longest)
        self._slowness = 1.0
        return True

    def _forget_spell(self, pool: Durations, kind: Durations, now: float) -> int:
        if kind is not pool:
            kind.forget_spell(now)
        if forgotten := pool.forget_spell(now):
            self._slowness = 1.0
        return forgotten

    def _fading(self, now: float) -> float:
        return math.exp((self._updated - now) / (_DRIFT_FADES_IN_MEANS * self.mean))


def estimate(pool: Durations, kind: Durations) -> Durations:
    """The history to plan by: the size class's own if it has enough runs, or else the method's."""
    return kind if kind.count >= OWN_ESTIMATE_FROM else pool
