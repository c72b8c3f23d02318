"""Keeps a bounded set of slow and failed chains, and lays each out as a timeline.

It lives outside `unknot.dashboard` so that `unknot ps` needs no extra. Times are Unix times.
"""

import heapq
import math
from bisect import insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from unknot.core.spans import SLOW, YOUNG, Ending, Kind, Mark, Span
from unknot.journal.phrases import counted, duration
from unknot.journal.records import Calls
from unknot.journal.sieve import MAX_SPANS, is_slow, weight
from unknot.journal.status import VERSION

MAX_SLOW: Final = 40
MAX_SLOWEST: Final = 10
"""The slowest chains that are kept besides the latest, so that a flood leaves the worst."""
MAX_FAILED: Final = 40
WAITS: Final = ("quota", "wait", "outside")
"""The kinds of bar that never run, and yet are in no queue."""
_MAX_UNDECIDED: Final = 500
_MAX_RESUMES: Final = 20
_SAME_TIME: Final = 0.001


class Bar(Struct, frozen=True, kw_only=True):
    """A call, a step or a wait. Its times are seconds since its chain's timeline began."""

    depth: int
    kind: Kind
    name: str
    node: str
    """Where it ran or, if only its caller's end was recorded, where it was called from."""
    sent: float
    started: float | None
    """None if it only waited, or if only its caller's end was recorded."""
    ended: float
    own: float
    """The part of its time in which none of the bars under it was open."""
    ending: Ending
    error: str
    id: str
    is_away: bool
    is_replayed: bool
    resumed: list[float]
    """When a run was taken up again."""


class Timeline(Struct, frozen=True, kw_only=True):
    """One chain. Each bar is followed by those that it caused."""

    chain_id: str
    name: str
    unix_time: float
    seconds: float
    is_slow: bool
    is_open: bool
    error: str
    """That of its outermost call that failed."""
    runs: list[str]
    summary: str
    notes: list[str]
    bars: list[Bar]


class Chains(Struct, frozen=True, kw_only=True):
    """The answer to `GET /chains`. The chain that was last at work comes first."""

    version: int = VERSION
    chains: list[Timeline]
    note: str
    """What is kept, and what is not."""


@dataclass
class _Chain:
    """One chain's spans, by mark. A number is joined to its process's, so that all are unique."""

    spans: dict[Mark, Span] = field(default_factory=dict)
    sources: dict[Mark, str] = field(default_factory=dict)
    passes: dict[Mark, list[float]] = field(default_factory=dict)
    """When each run began, and when it was taken up again."""
    is_cut: bool = False
    is_thinned: bool = False
    is_slow: bool = False
    has_failed: bool = False
    seconds: float = 0.0
    drawn: Timeline | None = None
    """It is kept while nothing of it is open, since a live page asks every second."""

    def draw(self, chain_id: str, now: float) -> Timeline:
        if self.drawn is None or self.drawn.is_open:
            self.drawn = _Layout(self, now).timeline(chain_id)
        return self.drawn

    def add(self, span: Span, source: str) -> None:
        """A run, a step or a wait may have a span from each pass, and they come in any order."""
        if span.kind == "run":
            passes = self.passes.setdefault(span.mark, [])
            if all(abs(span.sent - each) > _SAME_TIME for each in passes):
                insort(passes, span.sent)
                del passes[1:-_MAX_RESUMES]
        if (other := self.spans.get(span.mark)) is not None:
            if _standing(other) > _standing(span):
                span, other, source = other, span, self.sources[span.mark]
            if other.sent < span.sent:
                started = span.started if other.started is None else other.started
                span = replace(span, sent=other.sent, started=started)
            span = replace(span, parent=span.parent or other.parent)
        self.spans[span.mark], self.sources[span.mark] = span, source

    def judge(self) -> None:
        spans, self.drawn = list(self.spans.values()), None
        self.is_slow |= is_slow(spans)
        self.has_failed |= any(span.ending == "failed" for span in spans)
        self.seconds = max(span.ended for span in spans) - min(span.sent for span in spans)
        if len(spans) > MAX_SPANS:
            kept = heapq.nlargest(MAX_SPANS, spans, lambda s: (s.ending == "open", weight(s)))
            self.spans, self.is_cut = {span.mark: span for span in kept}, True
            self.sources = {mark: self.sources[mark] for mark in self.spans}
            self.passes = {mark: at for mark, at in self.passes.items() if mark in self.spans}

    def has(self, name: str) -> bool:
        return any(name in (span.chain, span.id, span.run) for span in self.spans.values())


class Timelines:
    """The chains of one process or several. Those with the id `wanted` are never dropped."""

    def __init__(self, wanted: str = "") -> None:
        self._wanted = wanted
        self._chains: OrderedDict[str, _Chain] = OrderedDict()
        self._found: set[str] = set()
        self._omitted = 0
        self._restarts: Counter[int] = Counter()

    def add(self, record: Calls, source: int, offset: float) -> None:
        """`source` tells journals apart, and `offset` turns the record's times into Unix times."""
        touched: dict[str, _Chain] = {}
        process = self._process(source)
        for span in record.spans:
            chain = touched[span.chain] = self._chains.setdefault(span.chain, _Chain())
            self._chains.move_to_end(span.chain)
            chain.add(_placed(span, process, offset), process)
            if self._wanted and self._wanted in (span.chain, span.id, span.run):
                self._found.add(span.chain)
        for chain in touched.values():
            if record.thinned_at is not None:
                began = min(span.sent for span in chain.spans.values())
                chain.is_thinned |= began <= record.thinned_at + offset
            chain.judge()
        self._omitted += record.omitted
        self._trim()

    def end(self, source: int, time: float) -> None:
        """A process's journal has ended, so nothing more will be heard of its open spans."""
        process = self._process(source)
        self._restarts[source] += 1
        for chain in self._chains.values():
            for mark, span in chain.spans.items():
                if span.ending == "open" and chain.sources[mark] == process:
                    chain.spans[mark] = replace(span, ending="lost", ended=max(time, span.ended))

    def forget_ended(self) -> None:
        """Keep only the chains that are open now."""
        for name, chain in list(self._chains.items()):
            if all(span.ending != "open" for span in chain.spans.values()):
                del self._chains[name]
        self._omitted = 0

    def report(self, now: float, name: str = "") -> Chains:
        """All of them, or those that have a chain's, a call's or a run's id."""
        name = name or self._wanted
        chains = [
            chain.draw(chain_id, now)
            for chain_id, chain in reversed(self._chains.items())
            if (chain_id in self._found or chain.has(name) if name else _is_kept(chain))
        ]
        note = (
            f"A chain is kept if it takes {duration(SLOW)} or a call in it fails: the latest "
            f"{MAX_SLOW} slow ones, the {MAX_SLOWEST} slowest, and the latest {MAX_FAILED} that "
            f"failed. Calls that succeed in a chain’s first {duration(YOUNG)} are left out."
        )
        if self._omitted:
            note += f" At least {counted(self._omitted, 'other chain')} found no room."
        return Chains(chains=chains, note=note)

    def _process(self, source: int) -> str:
        return f"{source}.{self._restarts[source]}"

    def _trim(self) -> None:
        chains = [each for each in self._chains.items() if each[0] not in self._found]
        slow = [name for name, chain in chains if chain.is_slow]
        failed = [name for name, chain in chains if chain.has_failed]
        undecided = [name for name, chain in chains if not _is_kept(chain)]
        older = slow[:-MAX_SLOW]
        slowest = heapq.nlargest(MAX_SLOWEST, older, lambda name: self._chains[name].seconds)
        dropped = {*slow, *failed} - {*slow[-MAX_SLOW:], *slowest, *failed[-MAX_FAILED:]}
        self._omitted += len(dropped)
        for name in (*dropped, *undecided[:-_MAX_UNDECIDED]):
            del self._chains[name]


def _standing(span: Span) -> tuple[bool, bool, float]:
    """Of two spans with one mark, the one that stands higher says how it has ended."""
    is_final = span.ending in ("done", "failed") or span.is_replayed
    return is_final, not span.is_replayed, span.ended


def _is_kept(chain: _Chain) -> bool:
    return chain.is_slow or chain.has_failed


def _placed(span: Span, source: str, offset: float) -> Span:
    def unique(mark: Mark) -> Mark:
        return f"{source}/{mark}" if mark and isinstance(mark, int) else mark

    return replace(_moved(span, offset), mark=unique(span.mark), parent=unique(span.parent))


def _moved(span: Span, by: float) -> Span:
    started = None if span.started is None else span.started + by
    return replace(span, sent=span.sent + by, started=started, ended=span.ended + by)


class _Layout:
    """Nests one chain's spans, and joins the two ends of each call between domains."""

    def __init__(self, chain: _Chain, now: float) -> None:
        self._chain = chain
        spans = self._spans = {
            mark: replace(span, ended=max(now, span.ended)) if span.ending == "open" else span
            for mark, span in chain.spans.items()
        }
        for span in chain.spans.values():  # a run is older than the steps that it has replayed
            if span.is_replayed and (run := spans.get(span.parent)) and span.sent < run.sent:
                spans[run.mark] = replace(run, sent=span.sent, started=span.sent)
        self._below: defaultdict[Mark, list[Span]] = defaultdict(list)
        self._callers = {span.id: span for span in spans.values() if span.is_away}
        self._hosts: defaultdict[int, list[Span]] = defaultdict(list)
        """By their hops, the turns and the trips outside."""
        for span in spans.values():
            if span.kind == "outside" or (span.started is not None and span.kind != "step"):
                self._hosts[span.hops].append(span)
        for span in sorted(spans.values(), key=lambda span: (span.sent, span.hops)):
            self._below[self._parent_of(span)].append(span)

    def timeline(self, chain_id: str) -> Timeline:
        chain, rows = self._chain, list(self._rows())
        began = min(span.sent for _, span, _ in rows)
        bars = [self._bar(depth, span, under, began) for depth, span, under in rows]
        failed = [bar for bar in bars if bar.error]
        notes = {
            f"Only its {MAX_SPANS} longest or failed calls and steps are kept.": chain.is_cut,
            "So many calls ended meanwhile that some of these may be missing.": chain.is_thinned,
            "A call that led to these ended too soon, or in a process that is not recorded.": any(
                span.hops > 1 for span in self._below[0]
            ),
        }
        return Timeline(
            chain_id=chain_id,
            name=bars[0].name,
            unix_time=began,
            seconds=max(bar.ended for bar in bars),
            is_slow=chain.is_slow,
            is_open=any(bar.ending == "open" for bar in bars),
            error=min(failed, key=lambda bar: bar.depth).error if failed else "",
            runs=list(dict.fromkeys(span.run for span in self._spans.values() if span.run)),
            summary=_summary(bars),
            notes=[note for note, holds in notes.items() if holds],
            bars=bars,
        )

    def _parent_of(self, span: Span) -> Mark:
        if span.parent in self._spans:
            return span.parent
        if not (span.parent or span.is_away) and span.id in self._callers:
            return self._callers[span.id].mark
        # A call-back has no mark of its trip outside, nor a tell of its sender in another domain.
        sender = "" if span.parent else span.id.rpartition(":")[0]
        around = [
            each
            for each in self._hosts[span.hops - 1]
            if each.sent <= span.sent <= each.ended
            and (each.kind == "outside" or each.node == sender)
        ]
        return around[0].mark if len(around) == 1 else 0

    def _rows(self) -> Iterator[tuple[int, Span, list[Span]]]:
        """Each span with its depth and those just under it. It loops, since a chain may be deep."""
        left = dict(self._spans)
        while left:  # only a damaged journal has parents in a circle, which no root leads to
            roots = [span for span in self._below[0] if span.mark in left] or [*left.values()][:1]
            stack = [(0, self._joined(span, 0.0, left)) for span in reversed(roots)]
            while stack:
                depth, (span, shift, below) = stack.pop()
                under = [self._joined(each, shift, left) for each in below if each.mark in left]
                yield depth, span, [each for each, _, _ in under]
                stack += [(depth + 1, each) for each in reversed(under)]

    def _joined(
        self, span: Span, shift: float, left: dict[Mark, Span]
    ) -> tuple[Span, float, list[Span]]:
        """One span for a call and whatever served it: its callee's end, a shared turn, or a run.

        `shift` is what keeps its process's clock from putting it outside the call that led there.
        """
        del left[span.mark]
        below, span = self._below[span.mark], _moved(span, shift)
        while span.started is None and len(below) == 1 and below[0].mark in left:
            if (inner := below[0]).name != span.name:
                break
            del left[inner.mark]
            is_answered = span.ending == "done" and span.kind in ("call", "quota")
            if self._chain.sources[inner.mark] != self._chain.sources[span.mark]:
                latest = span.ended - inner.ended if is_answered else math.inf
                shift = max(span.sent - inner.sent, min(shift, latest))
            below, inner = self._below[inner.mark], _moved(inner, shift)
            # A caller may fail without its callee, as at a deadline. A run outlives its callers.
            is_callers = span.ending == "failed" and inner.kind != "run" and not inner.error
            span = replace(
                inner,
                id=span.id or inner.id,
                sent=min(span.sent, inner.sent),
                ended=max(span.ended, inner.ended),
                ending=span.ending if is_callers else inner.ending,
                error=span.error if is_callers else inner.error,
            )
        return span, shift, below

    def _bar(self, depth: int, span: Span, under: list[Span], began: float) -> Bar:
        own, reached = 0.0, span.sent if span.started is None else span.started
        for each in sorted(under, key=lambda each: each.sent):
            own += max(0.0, min(each.sent, span.ended) - reached)
            reached = max(reached, reached if each.kind == "tell" else each.ended, each.sent)
        passes = self._chain.passes.get(span.mark, ())
        return Bar(
            depth=depth,
            kind=span.kind,
            name=span.name,
            node=span.node,
            sent=round(span.sent - began, 6),
            started=None if span.started is None else round(span.started - began, 6),
            ended=round(span.ended - began, 6),
            own=round(own + max(0.0, span.ended - reached), 6),
            ending=span.ending,
            error=span.error,
            id=span.id,
            is_away=span.is_away,
            is_replayed=span.is_replayed,
            resumed=[
                round(at - began, 6)
                for at in passes
                if at > self._spans[span.mark].sent + _SAME_TIME
            ],
        )


def _summary(bars: list[Bar]) -> str:
    """The three longest stretches that no deeper bar accounts for."""
    stretches: list[tuple[float, str]] = []
    for bar in bars:
        if bar.started is not None:
            stretches.append((bar.started - bar.sent, f"queued for {bar.name}"))
        doing = "waiting for" if bar.started is None else "in"
        if bar.kind == "run" and bar.started is not None:
            doing = "outside the steps of"
        elif bar.started is None and not (bar.is_away or bar.kind in WAITS):
            doing = "queued for"
        stretches.append((bar.own, f"{doing} {bar.name}"))
    longest = heapq.nlargest(3, stretches, key=lambda each: each[0])
    least = max(longest[0][0] / 20, 1e-6)
    return ", ".join(f"{duration(took)} {what}" for took, what in longest if took >= least)
