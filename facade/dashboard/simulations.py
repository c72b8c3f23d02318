"""Records runs in virtual time for the page."""

from collections.abc import Iterator
from contextlib import closing
from itertools import count

from msgspec.structs import replace

from unknot.actors.api.federation import Federation
from unknot.actors.api.snapshot import ExecutorInfo
from unknot.dashboard import wording
from unknot.dashboard.history import MAX_MOMENTS, History, trimmed
from unknot.dashboard.view import Executor, Moment, Recording, Run
from unknot.events import DelegationAccepted, DelegationMissed, DelegationRefused
from unknot.journal.observer import DEFAULT_INTERVAL, Observer
from unknot.journal.records import Record, Sample
from unknot.policies.admission.envelope import Envelope
from unknot.replay import baselines
from unknot.replay.driver import EXECUTOR, domain_name, handler_name
from unknot.replay.report import Report
from unknot.replay.trace import MISSED, REFUSED, Outcomes, Trace
from unknot.transport.admission import Account

_SAMPLES_OF_A_REPLAY = MAX_MOMENTS - 20
"""Few enough that none is thinned out. The last tasks finish after the last arrival."""


class Recorder:
    """Call it with a simulation's federation, on its loop."""

    def __init__(self, interval: float = DEFAULT_INTERVAL, *, with_graph: bool = True) -> None:
        self._interval = interval
        self._history = History(with_graph=with_graph)

    def __call__(self, federation: Federation) -> "closing[Observer]":
        return closing(Observer(federation, self._add, self._interval))

    def run(self, title: str, subtitle: str) -> Run:
        return self._history.run(title, subtitle, simulated=True)

    def _add(self, record: Record) -> None:
        self._history.add(record)


class ReplayRecorder(Recorder):
    def __init__(self, trace: Trace, slots: int) -> None:
        span = trace.arrival[-1] if len(trace) else 0.0
        super().__init__(max(0.01, span / _SAMPLES_OF_A_REPLAY), with_graph=False)
        self._trace, self._slots = trace, slots
        self._names = {
            numbered(number): wording.clipped(name)
            for numbered, names in ((handler_name, trace.methods), (domain_name, trace.proposers))
            for number, name in enumerate(names)
        }

    def recording(self, report: Report) -> Recording:
        trace, slots = self._trace, self._slots
        ours = self.run("unknot admission", "accepts a task if it can certify the deadline")
        times = [moment.time for moment in ours.moments]
        moments = list(_moments(trace, slots, baselines.trailing_rule(trace, slots), times))
        by_deadline = report.policies["rule_60s_edf"].total.missed_share
        rule = Run(
            title="The 60 s rule, first come first served",
            subtitle=f"earliest deadline first, it would miss {by_deadline:.2%}",
            moments=moments,
            opens_at=moments[-1].id,
        )
        title = f"{wording.counted(len(trace), 'task')} on {wording.counted(slots, 'slot')}"
        return Recording(f"{title}, replayed", [rule, ours], same_clock=True)

    def _add(self, record: Record) -> None:
        """A replay's domains and handlers go by number. The page has the trace's own names."""
        names = self._names
        if isinstance(record, DelegationAccepted | DelegationRefused | DelegationMissed):
            record = replace(record, method=names[record.method], proposer=names[record.proposer])
        elif isinstance(record, Sample):
            record = replace(record, executors=list(map(self._renamed, record.executors)))
        super()._add(record)

    def _renamed(self, info: ExecutorInfo) -> ExecutorInfo:
        methods = {self._names[name]: times for name, times in info.envelope.methods.items()}
        return replace(info, envelope=replace(info.envelope, methods=methods))


def _moments(trace: Trace, slots: int, outcomes: Outcomes, times: list[float]) -> Iterator[Moment]:
    """A baseline at the same times. It runs late work to the end, so the last moment has all."""
    fate, ended, ids = outcomes.fate, outcomes.ended, count(1)
    finishing = sorted((t for t in range(len(trace)) if fate[t] != REFUSED), key=ended.__getitem__)
    account, envelope, arrived, finished = Account(), Envelope(slots, 0.0), 0, 0
    methods = list(map(wording.clipped, trace.methods))
    last = ended[finishing[-1]] if finishing else 0.0
    for time in [*times, last] if last > times[-1] else times:
        # The first moment comes before the first task, as the real actor's does.
        while time and arrived < len(trace) and trace.arrival[arrived] <= time:
            account.refused += fate[arrived] == REFUSED
            account.accepted += fate[arrived] != REFUSED
            arrived += 1
        while finished < len(finishing) and ended[task := finishing[finished]] <= time:
            envelope.note(methods[trace.method[task]], trace.service[task], ended[task])
            account.missed += fate[task] == MISSED
            finished += 1
        executors = [Executor(EXECUTOR, trimmed(envelope.publish(time)), None, replace(account))]
        tone, headline, sentence = wording.of_admission(executors)
        yield Moment(
            id=next(ids),
            time=time,
            tone=tone,
            headline=headline,
            sentence=sentence,
            executors=executors,
        )
