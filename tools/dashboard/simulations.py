"""Records runs in virtual time for the page."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate

from msgspec.structs import replace

from unknot.actors.api.federation import Federation
from unknot.dashboard import verdicts
from unknot.dashboard.history import MAX_MOMENTS, History
from unknot.dashboard.logbook import Logbook
from unknot.dashboard.moments import executor_of, shown_executor
from unknot.dashboard.situation import Situation
from unknot.dashboard.thinning import Thinned
from unknot.dashboard.view import Executor, Moment, Recording, Requests, Run
from unknot.events import DelegationAccepted, DelegationMissed, DelegationRefused, Event
from unknot.journal.observer import DEFAULT_INTERVAL, Observer
from unknot.journal.phrases import clipped, counted
from unknot.journal.records import Record, Sample
from unknot.policies.admission.envelope import Envelope
from unknot.replay import baselines
from unknot.replay.driver import EXECUTOR, domain_name, handler_name
from unknot.replay.report import Report
from unknot.replay.trace import MISSED, ON_TIME, REFUSED, Outcomes, Trace

_SAMPLES_OF_A_REPLAY = MAX_MOMENTS - 20
"""Few enough that none is thinned out. The last tasks finish after the last arrival."""


class Recorder:
    """Records a simulation. Call it with the federation, on its loop."""

    def __init__(self, interval: float = DEFAULT_INTERVAL) -> None:
        self._interval = interval
        self._history = History(Situation())

    def __call__(self, federation: Federation) -> "closing[Observer]":
        return closing(Observer(federation, self._history.add, self._interval))

    def run(self, title: str, subtitle: str) -> Run:
        return self._history.run(title, subtitle)


class ReplayRecorder:
    """Records a replay. Call it with the federation, on its loop, whose clock is the trace's."""

    def __init__(self, trace: Trace, slots: int) -> None:
        self._trace, self._slots = trace, slots
        self._work = [0.0, *accumulate(trace.service)]
        self._logbook = Logbook()
        self._samples: Thinned[tuple[float, Executor]] = Thinned(MAX_MOMENTS)
        self._names = {
            numbered(number): clipped(name)
            for numbered, names in ((handler_name, trace.methods), (domain_name, trace.proposers))
            for number, name in enumerate(names)
        }

    def __call__(self, federation: Federation) -> "closing[Observer]":
        span = self._trace.arrival[-1] if len(self._trace) else 0.0
        return closing(Observer(federation, self._add, max(0.01, span / _SAMPLES_OF_A_REPLAY)))

    def recording(self, report: Report) -> Recording:
        trace, slots, samples = self._trace, self._slots, list(self._samples)
        ours = replace(
            self._run("unknot admission", "accepts a task if it can certify the deadline", samples),
            events=self._logbook.entries(),
            totals=dict(self._logbook.totals),
        )
        by_deadline = report.policies["rule_60s_edf"].total.missed_share
        times = [time for time, _ in samples]
        rule = self._run(
            "The 60 s rule, first come first served",
            f"earliest deadline first, it would miss {by_deadline:.2%}",
            list(_baseline(trace, slots, baselines.trailing_rule(trace, slots), times)),
        )
        title = f"{counted(len(trace), 'task')} on {counted(slots, 'slot')}"
        return Recording(f"{title}, replayed", [rule, ours], same_clock=True)

    def _add(self, record: Record) -> None:
        """A replay's domains and handlers go by number. The page has the trace's own names."""
        names = self._names
        if isinstance(record, DelegationAccepted | DelegationRefused | DelegationMissed):
            record = replace(record, method=names[record.method], proposer=names[record.proposer])
        if isinstance(record, Event):
            self._logbook.add(record, record.time)
        elif isinstance(record, Sample):
            (info,) = record.executors
            methods = {names[name]: times for name, times in info.envelope.methods.items()}
            executor = executor_of(replace(info, envelope=replace(info.envelope, methods=methods)))
            # The last of a stretch wins, and so the last of all, which has the totals.
            rank = record.time, record.last
            self._samples.offer(record.time, rank, lambda: (record.time, executor))

    def _run(self, title: str, subtitle: str, samples: list[tuple[float, Executor]]) -> Run:
        moments = []
        for number, (time, executor) in enumerate(samples, 1):
            verdict = verdicts.of_admission(executor)
            moment = Moment(
                id=number,
                time=time,
                tone=verdict.tone,
                headline=verdict.headline,
                sentence=verdict.sentence,
                executors=[replace(executor, load=self._load_until(time))],
            )
            moments.append(moment)
        return Run(title=title, subtitle=subtitle, moments=moments, opens_at=moments[-1].id)

    def _load_until(self, time: float) -> float:
        """As the report has it, for the tasks that have arrived."""
        arrival = self._trace.arrival
        arrived = bisect_right(arrival, time)
        span = arrival[arrived - 1] - arrival[0] if arrived else 0.0
        return self._work[arrived] / (self._slots * span) if span else 0.0


def _baseline(
    trace: Trace, slots: int, outcomes: Outcomes, times: list[float]
) -> Iterator[tuple[float, Executor]]:
    """A baseline at the same times. It runs late work to the end, so the last moment has all."""
    fate, ended = outcomes.fate, outcomes.ended
    finishing = sorted((t for t in range(len(trace)) if fate[t] != REFUSED), key=ended.__getitem__)
    fates, envelope, arrived, finished = Counter[int](), Envelope(slots, 0.0), 0, 0
    methods = list(map(clipped, trace.methods))
    last = ended[finishing[-1]] if finishing else 0.0
    for time in [*times, last] if last > times[-1] else times:
        # The first moment comes before the first task, as the real actor's does.
        while time and arrived < len(trace) and trace.arrival[arrived] <= time:
            fates[REFUSED] += fate[arrived] == REFUSED
            arrived += 1
        while finished < len(finishing) and ended[task := finishing[finished]] <= time:
            envelope.note(methods[trace.method[task]], trace.service[task], ended[task])
            fates[fate[task]] += 1
            finished += 1
        refused = fates[REFUSED]
        requests = Requests(arrived - refused, refused, 0, fates[MISSED], fates[ON_TIME])
        yield time, shown_executor(EXECUTOR, envelope.publish(time), None, requests)
