"""Turns records into one run of the page, in bounded memory however many there are.

It owns the choice of moments. Their ids rise with time, and a moment never changes once it is made.
"""

from collections import deque
from itertools import count, takewhile
from typing import Literal

from msgspec.structs import replace

from unknot import events
from unknot.dashboard.layout import Stage
from unknot.dashboard.logbook import Logbook
from unknot.dashboard.moments import KnotEvent, describe
from unknot.dashboard.situation import Situation
from unknot.dashboard.thinning import Rank, Thinned
from unknot.dashboard.throughput import Throughput
from unknot.dashboard.view import Death, Entry, Mark, Moment, Run
from unknot.journal.phrases import clipped, listed
from unknot.journal.records import Alive, Dropped, Record, Sample, Start

MAX_MOMENTS = 400
MAX_MARKS = 100
MAX_ALARMS = 200
_FEWER_MARKS = "Only the latest kills, restarts, aborts and drains are marked."
_LONGEST_GAP = 30.0
_STARTS_TOGETHER = 1.0
"""A process that begins within this many seconds of the first gets no mark of its own."""
_TONES = ("calm", "warning", "good", "alarm")
"""The tones, from the least telling to the most."""
_ALARMS = (
    events.RecoveryStalled
    | events.RecoveryInterlocked
    | events.RecoveryThrashing
    | events.TurnStalled
)

Ending = Literal["killed", "stopped", "cut off", "running", "ended"]
_ENDINGS: dict[Ending, str] = {
    "killed": "It was killed, crashed or froze. This is its last recorded state.",
    "stopped": "The process stopped.",
    "cut off": (
        "Its journal ends with no shutdown, and this is its last recorded state. "
        "A copy that was made while it ran would end so too."
    ),
    "running": "The journal ends with no shutdown: the process is still running, or has just died.",
    "ended": "The process stopped, or was killed. This is its last recorded state.",
}


class History:
    """One run, built up record by record.

    It begins where `situation` stands, and from then on nothing else may change that.
    """

    def __init__(self, situation: Situation, *, least_bar: float = 1 / 16) -> None:
        self._situation = situation
        self._start = self._changed_at = self._kept_at = situation.now
        self._stage = Stage()
        self._logbook = Logbook()
        self._throughput = Throughput(least_bar, situation.now)
        self._ids = count(1)
        self._latest: Moment | None = None
        self._drawn: set[str] = set()
        self._moments: Thinned[Moment] = Thinned(MAX_MOMENTS)
        self._marks: deque[tuple[Mark | None, Moment]] = deque(maxlen=MAX_MARKS)
        """With moments that thinning must spare."""
        self._alarms: list[tuple[float, float]] = []
        self._alarmed = self._is_quiet = False
        self._modes = dict.fromkeys(sorted(situation.modes()))
        if any(situation.samples()):
            self._keep_moment()

    def add(self, record: Record, source: int = 0, *, starts_at: float = 0.0) -> None:
        """The arguments are those of `Situation.note`."""
        situation = self._situation
        if isinstance(record, Sample):
            self._add_sample(record, source)
            return
        situation.note(record, source, starts_at)
        self._stretch_alarm()
        if isinstance(record, Start):
            self._modes[record.mode] = None
        elif isinstance(record, Dropped):
            self._logbook.add_gap(record.count, situation.now)
        elif isinstance(record, Alive):
            self.advance(situation.now)
        elif isinstance(record, events.Event):
            process = situation.processes[source]
            if record.domain in process.nodes:
                record = replace(record, domain=process.nodes[record.domain])
            self._add_event(record, process.start.mode)

    def mark_end(self, source: int, ending: Ending, within: float | None = None) -> None:
        """Keeps the state in which the process was last seen. A death came `within` seconds."""
        process = self._situation.processes[source]
        sample = process.sample
        domains = clipped(listed([*map(process.node_of, sample.domains)])) if sample else ""
        tone: Literal["calm", "warning"] = "calm" if ending == "stopped" else "warning"
        entry, now = Entry(0, "journal.end", domains, _ENDINGS[ending], tone), self._situation.now
        if ending in ("killed", "cut off"):
            death = Death(now, None if within is None else now + within)
            self._mark("killed", replace(entry, tone="alarm"), death)
        else:
            self._mark("cut off" if ending == "running" else ending, entry)

    def end(self, source: int) -> None:
        """The process has gone while time goes on, so its last sample no longer stands."""
        self._situation.note_end(source)
        self._keep_moment()
        self._marks.append((None, self.latest()))

    def advance(self, time: float) -> None:
        """The common clock has reached `time`, though no record says so."""
        self._situation.move_to(time)
        self._stretch_alarm()
        if self._alarmed != self._situation.is_alarmed():
            self._keep_moment()
        else:
            self._stay_quiet()

    def forget_before(self, time: float) -> None:
        """Events, knots and marks stay, since they are bounded by count."""
        self._start = max(self._start, time)
        self._moments.forget_before(self._start)
        self._throughput.forget_before(self._start)

    def latest(self) -> Moment:
        return self._latest or self._new_moment()

    def run(self, title: str, subtitle: str = "", *, unix_time: float | None = None) -> Run:
        spared = [moment for _, moment in self._marks]
        endings = [each for mark, each in self._marks if mark and mark.label in _ENDINGS]
        knots = self._logbook.moments()
        kept = {each.id: each for each in (*self._moments, *spared, *knots, self.latest())}
        moments = sorted(kept.values(), key=lambda moment: moment.id)
        graphs = {each.id: each.graph for each in moments if each.graph}
        plans = self._stage.arrange(graphs, asides={each.id for each in knots})
        return Run(
            title=title,
            subtitle=subtitle or clipped(f"{', '.join(self._modes)} mode"),
            unix_time=unix_time,
            start=self._start,
            moments=[replace(each, plan=plans[each.id]) for each in moments],
            opens_at=_most_telling(moments, endings).id,
            thinned=bool(self._moments.width),
            notes=[_FEWER_MARKS] if len(self._marks) == MAX_MARKS else [],
            alarms=self._alarms.copy(),
            throughput=self._throughput.bars(),
            marks=[mark for mark, _ in self._marks if mark],
            tickets=self._logbook.tickets(),
            events=self._logbook.entries(),
            totals=dict(self._logbook.totals),
            dropped=self._logbook.dropped,
        )

    def _add_sample(self, sample: Sample, source: int) -> None:
        situation = self._situation
        last, offset = situation.processes[source].sample, situation.processes[source].offset
        changed = last is None or _visible(last) != _visible(sample)
        if changed and self._is_quiet:  # or the charts would spread the change over the quiet time
            self._keep_moment()
        completed, has_lost_one = situation.completed, bool(situation.ended)
        situation.note(sample, source, 0.0)
        self._stretch_alarm()
        turns = situation.completed - completed
        self._throughput.add((last or sample).time + offset, sample.time + offset, turns)
        if changed or self._alarmed != situation.is_alarmed():
            self._changed_at = situation.now
            self._keep_moment()
        else:
            self._stay_quiet()
        if last is None and has_lost_one:
            self._mark("restart", Entry(0, "journal.start", "", "A process starts again.", "calm"))
        elif last is None and situation.now > self._start + _STARTS_TOGETHER:
            self._mark("start", Entry(0, "journal.start", "", "A process starts.", "calm"))

    def _add_event(self, event: events.Event, mode: str) -> None:
        self._latest = None
        if isinstance(event, KnotEvent) and event.cycle:
            self._logbook.add_knot(event, next(self._ids), self._situation, mode)
            return
        shown_by = None
        if isinstance(event, _ALARMS):
            self._keep_moment()
        elif isinstance(event, events.OperatorAborted | events.OperatorDrained):
            label = "abort" if isinstance(event, events.OperatorAborted) else "drain"
            last = self._marks[-1][0] if self._marks else None
            # One drain is an event in each domain.
            if not last or last.label != label or self._situation.now > last.entry.time + 0.1:
                text = f"Here an operator ends it with `{label}`."
                self._mark(label, Entry(0, event.kind, "", text, "warning"))
            shown_by = self._marks[-1][1].id
        self._logbook.add(event, self._situation.now, shown_by)

    def _mark(self, label: str, entry: Entry, death: Death | None = None) -> None:
        self._is_quiet = False
        moment = self._new_moment()
        if death is not None:
            is_one_of_several = len(self._situation.processes) > 1 and entry.domain
            trouble = moment.verdicts()
            moment = self._latest = replace(
                moment,
                tone="alarm",
                headline=f"The process {f'of {entry.domain} ' if is_one_of_several else ''}died",
                sentence=entry.text,
                also=[each for each in trouble if each.tone != "calm"],
                death=death,
            )
        elif entry.tone != "calm":
            moment = self._latest = replace(moment, caveats=[entry.text, *moment.caveats])
        self._marks.append(
            (Mark(label, replace(entry, time=moment.time, moment=moment.id)), moment)
        )

    def _stretch_alarm(self) -> None:
        if self._alarmed:
            self._alarms[-1] = self._alarms[-1][0], self._situation.now

    def _stay_quiet(self) -> None:
        """The longer nothing changes, the fewer moments it takes."""
        now, self._latest = self._situation.now, None
        self._is_quiet = True
        if now - self._kept_at >= min(_LONGEST_GAP, max(1.0, (now - self._changed_at) / 3)):
            self._keep_moment()

    def _keep_moment(self) -> None:
        situation, self._latest = self._situation, None
        self._kept_at, self._is_quiet = situation.now, False
        alarmed = situation.is_alarmed()
        if alarmed and not self._alarmed:
            self._alarms.append((situation.now, situation.now))
            if len(self._alarms) > MAX_ALARMS:
                _join_nearest(self._alarms)
        self._alarmed = alarmed
        recoveries = situation.recovery_count()
        # Work at executors is left to chance, or the charts would show only their peaks.
        waits = 0 if situation.executors() else situation.wait_count()
        rank: Rank = (bool(situation.interlock()), alarmed, recoveries, waits)
        self._moments.offer(situation.now, rank, self._new_moment)

    def _new_moment(self) -> Moment:
        moment = self._latest = describe(self._situation, next(self._ids), self._drawn)
        self._drawn = {node.id for node in moment.graph.nodes} if moment.graph else set()
        return moment


def _visible(sample: Sample) -> Sample:
    """The sample without what the page does not show."""
    counters = replace(sample.counters, pins=0, control_messages=0, control_bytes=0)
    return replace(sample, time=0.0, counters=counters, last=False)


def _most_telling(moments: list[Moment], endings: list[Moment]) -> Moment:
    """The last death, or a frozen end. An alarm that ends is shown well clear of its end."""
    if deaths := [moment for moment in endings if moment.death]:
        return deaths[-1]
    if moments[-1].tone == "alarm" or moments[-1].standing:
        return moments[-1]
    best = max(moments, key=_interest)
    if best.tone != "alarm" or best in endings:
        return best
    before = reversed(moments[: moments.index(best) + 1])
    stretch = list(takewhile(lambda moment: moment.headline == best.headline, before))
    middle = (best.time + stretch[-1].time) / 2
    return min(stretch, key=lambda moment: abs(moment.time - middle))


def _interest(moment: Moment) -> Rank:
    """Of equals the last wins, which has the totals."""
    links = moment.graph.links if moment.graph else []
    interlocked = any(link.role == "interlock" for link in links)
    size = 0 if moment.tone == "alarm" or moment.executors else len(links)
    tone = _TONES.index(moment.tone)
    busy = bool(moment.executors), size, bool(moment.actors)
    return tone, interlocked, moment.knots, *busy, moment.id


def _join_nearest(spans: list[tuple[float, float]]) -> None:
    first = min(range(len(spans) - 1), key=lambda index: spans[index + 1][0] - spans[index][1])
    spans[first : first + 2] = [(spans[first][0], spans[first + 1][1])]
