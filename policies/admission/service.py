"""How long work takes, learned from what has run."""

import math
from bisect import bisect_right
from collections import deque
from itertools import accumulate

HISTORY = 1024
COLD_BELOW = 20
OWN_ESTIMATE_FROM = 100
"""A size class uses its method's pool until it has this many samples."""

_LARGEST_CLASS = 62
_DRIFT_WEIGHT = 1 / 32
_NOISE_WEIGHT = 1 / 128
_DRIFT_FADES_IN_MEANS = 30
_OUTLIER_IN_MEANS = 5


class Durations:
    """The last `HISTORY` service times of one kind of work."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self.running = 0
        self.cut_short_at: float | None = None
        """When the last run ended, if it was cancelled, so that its true length is unknown."""
        self.probe_missed_at = -math.inf
        self._recent: deque[float] = deque(maxlen=HISTORY)
        self._sorted: list[float] = []
        self._sums = [0.0]
        self._unsorted = 0

    def add(self, seconds: float) -> None:
        self._recent.append(seconds)
        self.count = len(self._recent)
        self._unsorted += 1
        if self._unsorted * 32 >= self.count:  # sorting for each sample would cost ten calls
            self._unsorted = 0
            self._sorted = sorted(self._recent)
            self._sums = list(accumulate(self._sorted, initial=0.0))
            self.mean = self._sums[-1] / self.count

    def quantile(self, share: float) -> float:
        values = self._sorted
        return values[min(int(share * len(values)), len(values) - 1)] if values else 0.0

    def remaining(self, age: float) -> float:
        """E[S − age | S > age]. Past all experience, a run is expected to take a mean more."""
        values = self._sorted
        shorter = bisect_right(values, age)
        if shorter == len(values):
            return self.mean
        return (self._sums[-1] - self._sums[shorter]) / (len(values) - shorter) - age


class ServiceModel:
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
        return self._kinds.get((method, None)) or self._kinds.setdefault(
            (method, None), Durations()
        )

    def kind(self, method: str, size: float | None) -> Durations:
        if size is None:
            return self.pool(method)
        key = (method, min(math.frexp(size)[1], _LARGEST_CLASS) if size >= 1 else 0)
        return self._kinds.get(key) or self._kinds.setdefault(key, Durations())

    def drift(self, now: float) -> float:
        """How much slower than its history work has been of late, beyond noise; never below 1."""
        excess = self._slowness - 1.0 - math.sqrt(self._variance * _DRIFT_WEIGHT / 2)
        return 1.0 + excess * self._fading(now) if excess > 0 else 1.0

    def _fading(self, now: float) -> float:
        return math.exp((self._updated - now) / (_DRIFT_FADES_IN_MEANS * self.mean))

    def learn(
        self, pool: Durations, kind: Durations, seconds: float, now: float, *, cut_short: bool
    ) -> None:
        known = estimate(pool, kind)
        if cut_short and seconds < known.quantile(1.0):
            seconds += known.remaining(seconds)
        if expected := known.mean or seconds:
            if self._slowness > 1:
                self._slowness = 1.0 + (self._slowness - 1.0) * self._fading(now)
            surprise = min(seconds / expected, _OUTLIER_IN_MEANS) - self._slowness
            self._slowness += _DRIFT_WEIGHT * surprise
            self._variance += _NOISE_WEIGHT * (surprise**2 - self._variance)
            self.mean += (_DRIFT_WEIGHT if self.mean else 1.0) * (expected - self.mean)
            self._updated = now
        for durations in (pool,) if kind is pool else (pool, kind):
            durations.add(seconds)
            durations.cut_short_at = now if cut_short else None


def estimate(pool: Durations, kind: Durations) -> Durations:
    return kind if kind.count >= OWN_ESTIMATE_FROM else pool
