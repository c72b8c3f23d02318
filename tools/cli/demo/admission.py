"""Bursts of tasks meet an executor: the real admission actor, beside a trailing-average rule."""

from msgspec import Struct
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unknot.replay import baselines, workloads
from unknot.replay.driver import drive
from unknot.replay.report import Result, measure

SLOTS = 8
SEED = 0
MINUTES = 30


class Comparison(Struct, frozen=True):
    """How each policy did on the same bursts."""

    policies: list[Result]


def run() -> Comparison:
    """Offer the same bursts to each policy."""
    trace = workloads.bursts(SLOTS, workloads.DEFAULT_LOAD, SEED, MINUTES * 60.0)
    outcomes = {
        "judge by the last 60 s": baselines.trailing_rule(trace, SLOTS),
        "certify, or counter": drive(trace, SLOTS, take_counters=True),
    }
    return Comparison([measure(label, trace, each) for label, each in outcomes.items()])


def render(report: Comparison) -> RenderableType:
    """The policies side by side, for a terminal."""
    table = Table(box=None, pad_edge=False)
    table.add_column("executor")
    for heading in ("on time", "promised and missed", "refused", "countered"):
        table.add_column(heading, justify="right")
    for policy in report.policies:
        total = policy.total
        counts = total.on_time, total.missed, total.refused, total.countered
        table.add_row(policy.label, *(f"{count:,}" for count in counts))
    tasks = report.policies[0].total.offered
    story = f"{tasks:,} tasks with deadlines reach {SLOTS} slots over {MINUTES} simulated minutes."
    title = Text("Promises in a burst", "bold")
    return Group(title, Text(story), Padding(table, (1, 2), expand=False))
