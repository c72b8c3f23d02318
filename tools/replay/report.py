"""The admission actor beside its baselines on one trace: the figures, and their tables."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from unknot.replay import baselines
from unknot.replay.driver import DEFAULT_ERROR_BUDGET, Observer, drive
from unknot.replay.trace import MISSED, ON_TIME, Advance, Outcomes, Trace

FORMAT = 1


class Figures(Struct, frozen=True):
    """What became of some tasks.

    Each offered task is on time, missed or refused. Shares run from 0 to 1.
    """

    offered: int
    on_time: int
    missed: int
    refused: int
    countered: int
    """Accepted with a relaxed deadline, and on time or missed by that deadline."""
    missed_share: float
    """Of the accepted tasks. The other shares are of the offered."""
    refused_share: float
    countered_share: float
    goodput: float
    goodput_by_work: float


class Result(Struct, frozen=True):
    """One policy's figures, in all and for each proposer."""

    label: str
    total: Figures
    proposers: dict[str, Figures]


class Report(Struct, frozen=True, kw_only=True):
    """The result of a replay: the workload, and how each policy did on it."""

    format: int = FORMAT
    tasks: int
    seconds: float
    slots: int
    load: float
    """The work offered, as a share of what the slots can do between the first and last arrival."""
    error_budget: float
    take_counters: bool
    skipped_rows: int = 0
    policies: dict[str, Result]
    """The real actor is "admission". The rest are simulated."""


def compare(
    trace: Trace,
    slots: int,
    *,
    take_counters: bool = False,
    error_budget: float = DEFAULT_ERROR_BUDGET,
    observer: Observer | None = None,
    advance: Advance | None = None,
) -> Report:
    """Run the admission actor and each baseline on one trace.

    `observer` and `advance` follow the real actor's run, which takes most of the time.
    """
    outcomes = drive(
        trace,
        slots,
        take_counters=take_counters,
        error_budget=error_budget,
        observer=observer,
        advance=advance,
    )
    policies = {"admission": measure("unknot admission", trace, outcomes)}
    for name, label, outcomes in _baselines(trace, slots, error_budget):
        policies[name] = measure(label, trace, outcomes)
    seconds = trace.arrival[-1] - trace.arrival[0] if len(trace) else 0.0
    return Report(
        tasks=len(trace),
        seconds=seconds,
        slots=slots,
        load=_share(sum(trace.service), slots * seconds),
        error_budget=error_budget,
        take_counters=take_counters,
        policies=policies,
    )


def measure(label: str, trace: Trace, outcomes: Outcomes) -> Result:
    """Sum up what one policy did with a trace."""
    tallies, total = [_Tally() for _ in trace.proposers], _Tally()
    columns = trace.proposer, trace.service, outcomes.fate, outcomes.countered
    for proposer, service, fate, countered in zip(*columns, strict=True):
        for tally in (tallies[proposer], total):
            tally.tasks[fate] += 1
            tally.work[fate] += service
            tally.countered += countered
    each = {name: tally.figures() for name, tally in zip(trace.proposers, tallies, strict=True)}
    return Result(label, total.figures(), each)


def render(report: Report) -> RenderableType:
    """The report's tables, for a terminal."""
    heading = (
        f"{report.tasks:,} tasks over {report.seconds:,.1f} s on {report.slots} slots: "
        f"load {report.load:.2f}, error budget {100 * report.error_budget:g}%"
    )
    if report.skipped_rows:
        heading += f", bad rows skipped: {report.skipped_rows:,}"
    policies = ((result.label, result.total) for result in report.policies.values())
    parts: list[RenderableType] = [Text(heading), _table("policy", policies)]
    if len(proposers := report.policies["admission"].proposers) > 1:
        parts.append(_table("admission, by proposer", proposers.items()))
    notes = (
        "Each task is counted once. Missed is a share of the accepted tasks, and the rest are "
        "shares of the offered. Goodput is what finished on time, by count and by work."
    )
    if report.take_counters:
        notes += " A countered task took a relaxed deadline, and is judged by it."
    return Group(*parts, Text(notes, style="dim"))


def _baselines(trace: Trace, slots: int, budget: float) -> Iterator[tuple[str, str, Outcomes]]:
    yield "accept_all", "accept all, FIFO", baselines.accept_all(trace, slots)
    outcomes = baselines.accept_all(trace, slots, drops_late=True)
    yield "accept_all_drop_late", "accept all, EDF, drop late", outcomes
    yield "rule_60s_fifo", "60 s rule, FIFO", baselines.trailing_rule(trace, slots)
    outcomes = baselines.trailing_rule(trace, slots, by_deadline=True)
    yield "rule_60s_edf", "60 s rule, EDF", outcomes
    yield "queue_cap", f"queue cap of {slots}", baselines.queue_cap(trace, slots, slots)
    cap, outcomes = baselines.best_queue_cap(trace, slots, budget)
    yield "best_queue_cap", f"best cap in hindsight: {cap}", outcomes
    yield "clairvoyant", "knowing every service time", baselines.clairvoyant(trace, slots)


def _table(subject: str, rows: Iterable[tuple[str, Figures]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(subject, overflow="fold")
    for heading in ("missed", "refused", "countered", "goodput", "by work"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in rows:
        shares = row.refused_share, row.countered_share, row.goodput, row.goodput_by_work
        table.add_row(Text(name), f"{row.missed_share:.2%}", *(f"{each:.1%}" for each in shares))
    return table


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class _Tally:
    """Counts outcomes towards `Figures`."""

    def __init__(self) -> None:
        self.tasks, self.work = [0, 0, 0], [0.0, 0.0, 0.0]
        """By fate."""
        self.countered = 0

    def figures(self) -> Figures:
        offered, on_time, missed = sum(self.tasks), self.tasks[ON_TIME], self.tasks[MISSED]
        refused = offered - on_time - missed
        return Figures(
            offered=offered,
            on_time=on_time,
            missed=missed,
            refused=refused,
            countered=self.countered,
            missed_share=_share(missed, on_time + missed),
            refused_share=_share(refused, offered),
            countered_share=_share(self.countered, offered),
            goodput=_share(on_time, offered),
            goodput_by_work=_share(self.work[ON_TIME], sum(self.work)),
        )
