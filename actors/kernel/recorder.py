"""Collects the spans of old chains and of failed calls, while a journal or a dashboard listens.

It owns the spans that are not yet handed over. Its work between two hand-overs is bounded, with an
allowance for each sort of span, so that a flood of one sort leaves room for the others.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Final, Protocol

from msgspec.structs import replace

from unknot.core.spans import SLOW, YOUNG, Ending, Mark, Span, type_of

_ALLOWANCES: Final = {"quick": 100, "failed": 250, "long": 1000, "slow": 1000, "open": 250}
MAX_OPEN: Final = 20_000
"""How many spans it follows that it has handed over as open. Others are shown when they end."""

new_mark: Final = itertools.count(1).__next__

Listener = Callable[[list[Span], bool], None]
"""It is given the spans, and whether an allowance ran out while they were collected."""


class Timed(Protocol):
    """A call, a step or a wait."""

    failure: str

    def began(self) -> float: ...

    def is_done(self) -> bool: ...

    def span(self, now: float) -> Span: ...


class Part:
    """A stretch of a turn that is no call: a run's step or wait, or a wait for an outside party."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self.ending: Ending = "open"
        self.failure = ""

    def began(self) -> float:
        return self._span.sent

    def is_done(self) -> bool:
        return self.ending != "open"

    def span(self, now: float) -> Span:
        ending = "failed" if self.failure else self.ending
        return replace(self._span, ended=now, ending=ending, error=self.failure)


class Recorder:
    """A federation's collector of spans. On a call's path, `is_on` or `gate` is tested first."""

    def __init__(self) -> None:
        self.is_on = False
        self.gate = math.inf
        """A quick turn is offered if the scheduler's stopwatch says its chain is this old."""
        self.clock_offset = 0.0
        """What the loop's clock is ahead of that stopwatch."""
        self._listeners: list[Listener] = []
        self._spans: dict[tuple[Mark, float], Span] = {}
        self._left = dict(_ALLOWANCES)
        self._parts: dict[Part, None] = {}
        self._open: dict[Timed, None] = {}

    def listen(self, listener: Listener) -> None:
        self._time = asyncio.get_running_loop().time
        self._listeners.append(listener)
        self._open.clear()  # so that the newcomer hears of them too
        self.is_on, self.gate = True, YOUNG - self.clock_offset

    def stop(self, listener: Listener) -> None:
        self._listeners.remove(listener)
        if not self._listeners:
            self.is_on, self.gate = False, math.inf
            self._spans, self._open = {}, {}

    def ended(self, timed: Timed, born: float) -> None:
        """Take its span, if it has failed or its chain, which began at `born`, is old."""
        now = self._time()
        if now - born < YOUNG and not timed.failure:
            return
        took = now - timed.began()
        sort = "slow" if took >= SLOW else "long" if took >= YOUNG else "quick"
        if timed in self._open:
            del self._open[timed]
        elif not self._allows("failed" if timed.failure and sort != "slow" else sort):
            return
        span = timed.span(now)
        self._spans[span.mark, span.sent] = span

    def recall(self, span: Span) -> None:
        """Take the span of a step that a replay has passed."""
        took = span.ended - span.sent
        if self._allows("long" if took >= YOUNG else "quick"):
            self._spans.setdefault((span.mark, span.sent), span)

    @contextmanager
    def timing(self, span: Span, born: float) -> Iterator[Part]:
        """The block is a part of a turn. It may say how it has ended, and else its error does."""
        part = Part(span)
        self._parts[part] = None
        try:
            yield part
        except Exception as error:
            part.failure = type_of(error)
            raise
        except BaseException:
            part.ending = part.ending if part.is_done() else "cancelled"
            raise
        finally:
            part.ending = part.ending if part.is_done() else "done"
            del self._parts[part]
            if self.is_on:
                self.ended(part, born)

    def hand_over(self, open_calls: Iterable[Timed]) -> None:
        """Give the listeners what has ended and, once each, what has been open for long."""
        now, spans = self._time(), self._spans
        for timed in [each for each in self._open if each.is_done()]:
            self.ended(timed, -math.inf)
        for timed in itertools.chain(open_calls, self._parts):
            if timed not in self._open and now - timed.began() >= SLOW and not timed.is_done():
                if len(self._open) >= MAX_OPEN or not self._allows("open"):
                    break
                self._open[timed] = None
                span = timed.span(now)
                spans[span.mark, span.sent] = span
        is_thinned = min(self._left.values()) < 0
        self._spans, self._left, self.gate = {}, dict(_ALLOWANCES), YOUNG - self.clock_offset
        for listener in self._listeners if spans else ():
            listener(list(spans.values()), is_thinned)

    def _allows(self, sort: str) -> bool:
        left = self._left[sort] = self._left[sort] - 1
        if left < 0 and sort == "quick":
            self.gate = math.inf
        return left >= 0
