"""Finds how far the wall clocks of several processes disagree, from calls that two of them saw.

A call appears at its caller and at its callee at nearly the same instant. Each side knows that
instant only to lie between two of its samples, so each call bounds the skew from both sides.
"""

import heapq
import zlib
from collections.abc import Sequence
from statistics import median

from unknot.core.address import is_spread_node, parse
from unknot.journal.records import Sample

MAX_CALLS = 2000
_LATENCY = 0.1
"""A disagreement of up to this many seconds may be the network's, and is left alone."""


class Appearances:
    """When one run's calls to and from other processes appeared, by its own wall clock."""

    def __init__(self) -> None:
        self.between: dict[str, tuple[float, float]] = {}
        self._last: tuple[float, set[str]] | None = None

    def add(self, sample: Sample, wall_time: float) -> None:
        own, here = set(sample.domains), {each.node for each in sample.nodes if each.here}
        crossing = {
            wait.call_id
            for wait in sample.waits
            if not own.issuperset((parse(wait.caller).domain, parse(wait.callee).domain))
            # Between two nodes, both ends are in one domain. An id begins with its caller's node.
            or wait.state == "sent"
            or (is_spread_node(maker := wait.call_id.partition(":")[0]) and maker not in here)
        }
        if self._last is not None:
            before, known = self._last
            for call_id in sorted(crossing - known):
                self.between.setdefault(call_id, (before, wall_time))
        self._last = None if sample.waits_omitted else (wall_time, crossing)
        if len(self.between) > 2 * MAX_CALLS:
            # The choice goes by a hash of the id, so that both sides of a call keep the same ones.
            kept = heapq.nsmallest(MAX_CALLS, self.between, key=lambda id: zlib.crc32(id.encode()))
            self.between = {call_id: self.between[call_id] for call_id in kept}


def corrections(runs: Sequence[Appearances]) -> list[float]:
    """What to add to each run's wall clock. Of runs that share calls, the first is trusted."""
    shifts: dict[int, float] = {}
    for first in range(len(runs)):
        reached = [] if first in shifts else [first]
        shifts.setdefault(first, 0.0)
        for one in reached:  # it grows as the loop goes
            for other, run in enumerate(runs):
                if other not in shifts and (skew := _skew(runs[one], run)) is not None:
                    shifts[other] = shifts[one] + skew
                    reached.append(other)
    return [shifts[index] for index in range(len(runs))]


def _skew(one: Appearances, other: Appearances) -> float | None:
    """Medians, since a call that was held up on its way appears late at one side only."""
    shared = [(one.between[id], other.between[id]) for id in one.between.keys() & other.between]
    if not shared:
        return None
    least = median(here[0] - there[1] for here, there in shared)
    most = median(here[1] - there[0] for here, there in shared)
    return 0.0 if least - _LATENCY <= 0 <= most + _LATENCY else (least + most) / 2
