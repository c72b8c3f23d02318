"""Turns a running federation's spans into records, for the chains that are worth keeping."""

import asyncio
import contextvars
import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Final

from unknot.actors.api.chains import SpanFeed
from unknot.actors.api.federation import Federation
from unknot.core.spans import SLOW, Mark, Span
from unknot.core.tables import remember
from unknot.journal.records import Calls

MAX_SPANS: Final = 200
"""The most spans that are kept of one chain."""
MAX_NEW_CHAINS: Final = 20
"""The most new chains in a record, for each of slow, failed, and begun in another process."""
_MAX_UNDECIDED: Final = 1000
_MAX_FOLLOWED: Final = 1000
_LEAST_INTERVAL: Final = 0.5
"""The recorder's allowances are for each hand-over, so more of those would cost more."""


def is_slow(spans: Iterable[Span]) -> bool:
    """Whether a chain is slow, both from end to end and in the sum of its calls.

    Both tests are needed: nested calls overlap, and a poller's quick calls lie far apart.
    """
    times = [(span.sent, span.ended) for span in spans]
    extent = max(end for _, end in times) - min(start for start, _ in times)
    return min(extent, sum(end - start for start, end in times)) >= SLOW


def weight(span: Span) -> tuple[bool, float]:
    """A span's claim to be kept. A caller mostly outweighs what it has called."""
    took = span.ended - span.sent
    return took >= SLOW or span.ending == "failed", took


class Sieve:
    """Calls `sink` on the loop until it is closed. It holds a chain's spans until it is judged.

    A part of another process's chain is passed on unjudged, since the whole may be slow.
    """

    def __init__(
        self, federation: Federation, sink: Callable[[Calls], object], interval: float
    ) -> None:
        self._sink, self._interval = sink, max(interval, _LEAST_INTERVAL)
        self._loop = asyncio.get_running_loop()
        self._undecided: OrderedDict[str, list[Span]] = OrderedDict()
        self._followed: OrderedDict[str, None] = OrderedDict()
        """The chains that have been passed on. All that follows of them is too."""
        self._open: set[Mark] = set()
        """The spans that were passed on as open, whose ends must never be left out."""
        self._thinned_at: float | None = None
        self._feed = SpanFeed(federation, self._take)
        self._tick()

    def close(self) -> None:
        self._timer.cancel()
        self._feed.close()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(
            self._interval, self._tick, context=contextvars.Context()
        )
        self._feed.pump()

    def _take(self, spans: list[Span], is_thinned: bool) -> None:
        passed: list[Span] = []
        touched: dict[str, list[Span]] = {}
        for span in spans:
            if span.chain in self._followed or span.mark in self._open:
                passed.append(span)
            elif span.chain in touched:
                touched[span.chain].append(span)
            else:
                touched[span.chain] = [*self._undecided.pop(span.chain, ()), span]
        chosen, omitted = self._choose(touched)
        for chain in chosen:
            passed += touched.pop(chain)
        for chain, held in touched.items():
            is_thinned |= len(held) > 2 * MAX_SPANS
            heaviest = heapq.nlargest(2 * MAX_SPANS, held, weight)
            remember(self._undecided, chain, heaviest, _MAX_UNDECIDED)
        for span in passed:
            remember(self._followed, span.chain, None, _MAX_FOLLOWED)
            if span.ending == "open":
                self._open.add(span.mark)
            else:
                self._open.discard(span.mark)
        now = self._loop.time()
        if is_thinned:
            self._thinned_at = now
        if passed:
            self._sink(Calls(time=now, spans=passed, thinned_at=self._thinned_at, omitted=omitted))

    def _choose(self, chains: dict[str, list[Span]]) -> tuple[list[str], int]:
        """Those to pass on, and how many slow or failed ones there was no room for."""
        here = self._feed.nodes()
        slow = [name for name, spans in chains.items() if is_slow(spans)]
        failed = [name for name, spans in chains.items() if any(s.error for s in spans)]
        foreign = [name for name in chains if name.rpartition(":")[0] not in here]
        chosen = dict.fromkeys(
            name
            for sort in (slow, failed, foreign)
            for name in heapq.nlargest(MAX_NEW_CHAINS, sort, lambda n: max(map(weight, chains[n])))
        )
        return list(chosen), len({*slow, *failed} - chosen.keys())
