"""Turns records into one run of the page, in bounded memory however many there are."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import count, takewhile

from msgspec.structs import replace

from unknot.actors.api.snapshot import ExecutorInfo
from unknot.dashboard import wording
from unknot.dashboard.graph import draw
from unknot.dashboard.layout import Stage
from unknot.dashboard.situation import Process, Situation
from unknot.dashboard.thinning import Rank, Thinned
from unknot.dashboard.view import Entry, Executor, Moment, Run, Ticket
from unknot.events import DeadlockBroken, Event, RecoveryInterlocked, RecoveryStalled
from unknot.journal.records import Dropped, Record, Sample, Start
from unknot.transport.admission import PublishedEnvelope

MAX_MOMENTS = 400
MAX_TICKETS = 100
MAX_ALARMS = 200
MAX_EXECUTORS = 6
_MAX_METHODS = 6
_LONGEST_GAP = 30.0
_EVENTS_OF_A_KIND = 50
_LATEST_OF_A_KIND = 10
_TONES = ("calm", "warning", "good", "alarm")
"""From the least telling to the most."""


class History:
    """`source` tells the journals of several processes apart. Records come in order of time."""

    def __init__(self, *, with_graph: bool = True) -> None:
        self._with_graph = with_graph
        self._situation = Situation()
        self._stage = Stage()
        self._ids = count(1)
        self._latest: Moment | None = None
        self._moments: Thinned[Moment] = Thinned(MAX_MOMENTS)
        self._tickets: Thinned[tuple[Ticket, Moment]] = Thinned(MAX_TICKETS)
        self._events: dict[str, Thinned[Entry]] = defaultdict(lambda: Thinned(_EVENTS_OF_A_KIND))
        self._latest_events: dict[str, deque[tuple[Event, float]]] = defaultdict(
            lambda: deque(maxlen=_LATEST_OF_A_KIND)
        )
        self._totals: Counter[str] = Counter()
        self._alarms: list[tuple[float, float]] = []
        self._alarmed = self._is_quiet = False
        self._changed_at = self._kept_at = 0.0
        self._dropped = 0
        self._unix_time = 0.0
        self._modes: dict[str, None] = {}

    def add(self, record: Record, source: int = 0, *, starts_at: float = 0.0) -> None:
        """A `Start` is put at `starts_at` on the common clock, and its run follows from there."""
        situation = self._situation
        if isinstance(record, Start):
            if not self._modes:
                self._unix_time = record.unix_time - starts_at
            self._modes[record.mode] = None
            situation.processes[source] = Process(offset=starts_at - record.time)
        process = situation.processes[source]
        if isinstance(record, Sample):
            self._add_sample(process, record)
            return
        self._move_to(record.time + process.offset)
        if isinstance(record, Dropped):
            self._dropped += record.count
            text = f"{wording.counted(record.count, 'record is', 'records are')} missing here"
            gap = Entry(situation.now, "journal.dropped", "", text, "warning")
            self._totals[gap.kind] += 1
            self._events[gap.kind].offer(gap.time, (record.count,), lambda: gap)
        elif not isinstance(record, Start):
            self._add_event(process, record)

    def end(self, source: int) -> None:
        """The process has gone while time goes on, so its last sample no longer stands."""
        self._close_quiet_stretch()
        self._situation.note_end(source)
        self._keep_moment()

    def advance(self, time: float, *, keeping: float) -> None:
        """The loop's clock of a live run has reached `time`. Forgets all but `keeping` seconds."""
        self._move_to(time + self._situation.processes[0].offset)
        self._stay_quiet()
        if (oldest := self._situation.now - keeping) > 0:
            self._moments.forget_before(oldest)
            self._tickets.forget_before(oldest)

    def run(self, title: str, subtitle: str = "", *, simulated: bool = False) -> Run:
        self._latest = self._latest or self._moment()
        kept = [*self._moments, *(each for _, each in self._tickets), self._latest]
        moments = sorted({each.id: each for each in kept}.values(), key=lambda m: m.id)
        scenes = self._stage.arrange({each.id: each.graph for each in moments if each.graph})
        return Run(
            title=title,
            subtitle=subtitle or wording.clipped(f"{', '.join(self._modes)} mode"),
            unix_time=None if simulated else self._unix_time,
            moments=[replace(m, scene=scenes[m.id].number) if m.graph else m for m in moments],
            opens_at=_most_telling(moments).id,
            thinned=bool(self._moments.width),
            plans={scene.number: scene.plan() for scene in scenes.values()},
            alarms=self._alarms.copy(),
            tickets=[ticket for ticket, _ in self._tickets],
            events=self._entries(),
            totals=dict(self._totals),
            dropped=self._dropped,
        )

    def _move_to(self, time: float) -> None:
        """A quiet stretch's last sample is written late, and must not turn the clock back."""
        self._situation.now = max(self._situation.now, time)
        if self._alarmed:
            self._alarms[-1] = self._alarms[-1][0], self._situation.now

    def _add_sample(self, process: Process, sample: Sample) -> None:
        changed = process.sample is None or _visible(process.sample) != _visible(sample)
        if changed:
            self._close_quiet_stretch()
        self._move_to(sample.time + process.offset)
        self._situation.note_sample(process, sample)
        if changed or self._alarmed != bool(self._situation.stalled()):
            self._changed_at = self._situation.now
            self._keep_moment()
        else:
            self._stay_quiet()

    def _stay_quiet(self) -> None:
        """The longer nothing changes, the fewer moments it takes."""
        now, self._latest = self._situation.now, None
        self._is_quiet = True
        if now - self._kept_at >= min(_LONGEST_GAP, max(1.0, (now - self._changed_at) / 3)):
            self._keep_moment()

    def _close_quiet_stretch(self) -> None:
        """Or the charts would spread the coming change over all of it."""
        if self._is_quiet:
            self._keep_moment()

    def _add_event(self, process: Process, event: Event) -> None:
        now, kind = self._situation.now, event.kind
        self._totals[kind] += 1
        self._events[kind].offer(now, (), lambda: wording.entry(event, now))
        self._latest_events[kind].append((event, now))
        self._situation.note_event(process, event)
        if isinstance(event, DeadlockBroken) and event.cycle:
            took = event.waiting + event.probing + event.claiming
            self._tickets.offer(now, (took,), lambda: self._ticket(event))
        if isinstance(event, RecoveryStalled | RecoveryInterlocked):
            self._keep_moment()

    def _entries(self) -> list[Entry]:
        entries: Counter[Entry] = Counter()
        for kind, kept in self._events.items():
            latest = (wording.entry(*each) for each in self._latest_events[kind])
            entries += Counter(kept) | Counter(latest)
        return sorted(entries.elements(), key=lambda entry: entry.time)

    def _keep_moment(self) -> None:
        situation, self._latest = self._situation, None
        self._kept_at, self._is_quiet = situation.now, False
        alarmed = bool(situation.stalled())
        if alarmed and not self._alarmed:
            self._alarms.append((situation.now, situation.now))
            if len(self._alarms) > MAX_ALARMS:
                _join_nearest(self._alarms)
        self._alarmed = alarmed
        recoveries = situation.recovery_count()
        # Work at executors is left to chance, or the charts would show only their peaks.
        waits = 0 if situation.executors() else situation.wait_count()
        rank: Rank = (bool(situation.interlock()), alarmed, recoveries, waits)
        self._moments.offer(situation.now, rank, self._latest_moment)

    def _latest_moment(self) -> Moment:
        self._latest = self._moment()
        return self._latest

    def _ticket(self, event: DeadlockBroken) -> tuple[Ticket, Moment]:
        moment, self._latest = self._moment(event), None
        name = wording.clipped("{} · {}".format(*event.ticket))
        phases = event.waiting, event.probing, event.claiming
        return Ticket(moment.time, moment.id, name, wording.clipped(event.victim), *phases), moment

    def _moment(self, breaking: DeadlockBroken | None = None) -> Moment:
        situation = self._situation
        waits = situation.waits()
        knots, victim = situation.knots(waits), None
        executors = _busiest(situation.executors())
        if breaking is not None:
            verdict = wording.of_break(breaking, len(knots))
            knots, victim = [breaking.cycle, *knots], (breaking.cycle[-1], breaking.cycle[0])
        elif not self._with_graph:
            verdict = wording.of_admission(executors)
        else:
            verdict = wording.of_trouble(situation, knots) or wording.of_calm(situation, len(waits))
        return Moment(
            id=next(self._ids),
            time=situation.now,
            tone=verdict.tone,
            headline=verdict.headline,
            sentence=verdict.sentence,
            caveats=wording.caveats(situation, len(executors)),
            graph=draw(situation, waits, knots, victim) if self._with_graph else None,
            actors=sum(sample.counters.actors for sample in situation.samples()),
            knots=len(knots),
            recoveries=situation.recovery_count(),
            broken=situation.broken,
            completed=situation.completed,
            executors=executors,
        )


def _visible(sample: Sample) -> object:
    counters = sample.counters.actors, sample.counters.completed
    omitted = sample.waits_omitted, sample.recoveries_omitted
    return counters, omitted, sample.domains, sample.waits, sample.recoveries, sample.executors


def _most_telling(moments: list[Moment]) -> Moment:
    """An alarm that ends is shown in its middle, well clear of what ended it."""
    best = max(moments, key=_interest)
    if best.tone != "alarm" or best is moments[-1]:
        return best
    before = reversed(moments[: moments.index(best) + 1])
    stretch = list(takewhile(lambda moment: moment.headline == best.headline, before))
    middle = (best.time + stretch[-1].time) / 2
    return min(stretch, key=lambda moment: abs(moment.time - middle))


def _interest(moment: Moment) -> Rank:
    """Of equals the last wins, which has the totals."""
    if moment.graph is None:
        return (moment.id,)
    interlocked = any(link.role == "interlock" for link in moment.graph.links)
    size = 0 if moment.tone == "alarm" or moment.executors else len(moment.graph.links)
    tone = _TONES.index(moment.tone)
    return tone, interlocked, moment.knots, bool(moment.executors), size, moment.id


def _join_nearest(spans: list[tuple[float, float]]) -> None:
    first = min(range(len(spans) - 1), key=lambda index: spans[index + 1][0] - spans[index][1])
    spans[first : first + 2] = [(spans[first][0], spans[first + 1][1])]


def _busiest(executors: Iterable[ExecutorInfo]) -> list[Executor]:
    def trouble(info: ExecutorInfo) -> tuple[int, int, int]:
        account = info.capacity.account
        return account.missed, account.refused, account.accepted

    shown = sorted(executors, key=trouble, reverse=True)[:MAX_EXECUTORS]
    return [
        Executor(info.address, trimmed(info.envelope), info.capacity, info.capacity.account)
        for info in sorted(shown, key=lambda info: info.address)
    ]


def trimmed(envelope: PublishedEnvelope) -> PublishedEnvelope:
    """With only its slowest methods."""
    slowest = sorted(envelope.methods.items(), key=lambda each: -each[1].p99)
    return replace(envelope, methods=dict(slowest[:_MAX_METHODS]))
