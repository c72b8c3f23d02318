"""Owns what an executor knows of each proposer: its account, and how long its bursts last."""

import math
from collections import deque
from operator import mul

from unknot.core.terms import Account

BIN_SECONDS = 30.0
DEFAULT_BURST_LENGTH = 600.0
MAX_PROPOSERS = 4096

_BINS_KEPT = 240
_BINS_NEEDED = 60


class Arrivals:
    """Offered tasks, counted in bins."""

    def __init__(self, now: float) -> None:
        self._full: deque[int] = deque(maxlen=_BINS_KEPT)
        self._count = 0
        self._bin_ends = now + BIN_SECONDS
        self._burst_length: float | None = None

    def note(self, now: float) -> None:
        if now >= self._bin_ends:
            passed = int((now - self._bin_ends) / BIN_SECONDS) + 1
            self._full.extend([self._count] + [0] * (min(passed, _BINS_KEPT) - 1))
            self._count, self._burst_length = 0, None
            self._bin_ends += passed * BIN_SECONDS
        self._count += 1

    def burst_length(self) -> float:
        """The first lag at which the autocorrelation is below 1/e. Too noisy to carry safety."""
        if self._burst_length is None:
            enough = len(self._full) >= _BINS_NEEDED
            self._burst_length = self._correlation_length() if enough else DEFAULT_BURST_LENGTH
        return self._burst_length

    def _correlation_length(self) -> float:
        mean = sum(self._full) / len(self._full)
        spread = [count - mean for count in self._full]
        threshold = sum(map(mul, spread, spread)) / math.e
        lags = range(1, len(spread))
        return BIN_SECONDS * next(
            (lag for lag in lags if sum(map(mul, spread, spread[lag:])) <= threshold), len(spread)
        )


class Proposer:
    """One domain that offers tasks: its account, its arrivals and its open work."""

    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.account = Account(on_time=0)
        self.arrivals = Arrivals(now)
        self.open_tasks = 0
        self.queued_tasks = 0
        self.queued_work = 0.0
        self._misses_allowed = 0.0

    def settle(self, budget: float, penalty: float, *, missed: bool) -> float:
        """Returns what this task is charged: the penalty, for a miss beyond the budget so far."""
        self._misses_allowed += budget
        if not missed:
            return 0.0
        if self._misses_allowed >= 1 - 1e-9:
            self._misses_allowed -= 1
            return 0.0
        return penalty


class Proposers:
    """A bounded table of proposers, by name."""

    def __init__(self) -> None:
        self._by_name: dict[str, Proposer] = {}

    def get(self, name: str, now: float) -> Proposer:
        proposer = self._by_name.get(name)
        if proposer is None:
            if len(self._by_name) >= MAX_PROPOSERS:
                self._by_name = {
                    key: each for key, each in self._by_name.items() if each.open_tasks
                }
            proposer = self._by_name[name] = Proposer(name, now)
        return proposer
