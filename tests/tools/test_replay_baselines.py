"""The baselines and the report, on traces small enough to work by hand."""

import math

import msgspec
import pytest

from unknot.cli.output import console
from unknot.replay import baselines
from unknot.replay.driver import drive
from unknot.replay.report import Report, compare, measure, render
from unknot.replay.trace import MISSED, ON_TIME, REFUSED, Trace


def trace_of(*tasks, proposers=("only",)):
    """Each task is its arrival, service time and deadline. Proposers take turns."""
    trace = Trace(list(proposers), ["work"])
    for number, (arrival, service, deadline) in enumerate(tasks):
        trace.add(arrival, service, math.nan, deadline, number % len(proposers), 0)
    return trace


def told(outcomes):
    return list(zip(outcomes.fate, outcomes.ended, strict=True))


URGENT_LAST = trace_of((0, 4, 10), (1, 4, 20), (2, 3, 6))


def test_accepting_all_runs_late_work_to_its_end_in_order_of_arrival():
    assert told(baselines.accept_all(URGENT_LAST, 1)) == [(ON_TIME, 4), (ON_TIME, 8), (MISSED, 11)]
    assert told(baselines.accept_all(URGENT_LAST, 2)) == [(ON_TIME, 4), (ON_TIME, 5), (ON_TIME, 7)]


def test_dropping_late_work_frees_its_slot_at_the_deadline():
    trace = trace_of((0, 9, 5), (1, 1, 2), (1, 2, 9), (2, 1, 4))
    outcomes = baselines.accept_all(trace, 1, drops_late=True)
    assert told(outcomes) == [(MISSED, 5), (MISSED, 3), (ON_TIME, 8), (ON_TIME, 6)]


def test_the_rule_lets_a_burst_in_and_then_refuses_at_an_idle_executor():
    """The queue's area is 10 × (30 + 20 + 10), so its mean is 10 at 45 s and 5 at 70 s."""
    trace = trace_of(*[(0, 10, 16)] * 4, (45, 10, 16), (70, 10, 16))
    fates = list(baselines.trailing_rule(trace, 1).fate)
    assert fates == [ON_TIME, MISSED, MISSED, MISSED, REFUSED, ON_TIME]


def test_the_rule_can_dispatch_by_deadline():
    assert baselines.trailing_rule(URGENT_LAST, 1).fate[2] == MISSED
    outcomes = baselines.trailing_rule(URGENT_LAST, 1, by_deadline=True)
    assert told(outcomes) == [(ON_TIME, 4), (ON_TIME, 11), (ON_TIME, 7)]


@pytest.mark.parametrize(("cap", "refused"), [(0, 2), (1, 1), (2, 0)])
def test_a_cap_counts_waiting_tasks_only(cap, refused):
    assert baselines.queue_cap(URGENT_LAST, 1, cap).fate.count(REFUSED) == refused


def test_an_expired_task_holds_no_place_under_a_cap():
    trace = trace_of((0, 10, 20), (1, 1, 2), (5, 1, 20))
    assert told(baselines.queue_cap(trace, 1, 1)) == [(ON_TIME, 10), (MISSED, 3), (ON_TIME, 11)]


def test_the_best_cap_is_the_most_useful_within_the_budget():
    trace = trace_of(*[(0, 1, 3)] * 4, (0, 1, 10))
    assert baselines.best_queue_cap(trace, 1, 0.01)[0] == 2
    assert baselines.best_queue_cap(trace, 1, 0.2)[0] == 4


def test_knowing_service_times_refuses_what_would_be_late_or_make_another_late():
    trace = trace_of((0, 4, 10), (1, 4, 8), (2, 2, 5), (2, 1, 5), (3, 9, 10))
    fates = list(baselines.clairvoyant(trace, 1).fate)
    assert fates == [ON_TIME, ON_TIME, REFUSED, ON_TIME, REFUSED]


def test_the_real_executor_dispatches_and_drops_as_the_baselines_assume():
    trace = trace_of((0, 9, 5), (0, 7, 20), (1, 2, 30), (2, 1, 5))
    expected = [(MISSED, 5), (ON_TIME, 7), (ON_TIME, 8), (ON_TIME, 6)]
    assert told(baselines.accept_all(trace, 2, drops_late=True)) == expected
    assert told(drive(trace, 2)) == [(fate, pytest.approx(end)) for fate, end in expected]


def test_figures_by_count_by_work_and_by_proposer():
    trace = trace_of((0, 4, 10), (1, 2, 4), (2, 3, 6), (6, 1, 5), proposers=("a", "b"))
    result = measure("cap", trace, baselines.queue_cap(trace, 1, 1))
    total, a, b = result.total, result.proposers["a"], result.proposers["b"]
    assert (total.offered, total.on_time, total.missed, total.refused) == (4, 2, 1, 1)
    assert (total.missed_share, total.refused_share) == (1 / 3, 1 / 4)
    assert (total.goodput, total.goodput_by_work) == (1 / 2, 5 / 10)
    assert (a.refused_share, a.missed_share, a.goodput_by_work) == (1 / 2, 0, 4 / 7)
    assert (b.refused_share, b.missed_share, b.goodput_by_work) == (0, 1 / 2, 1 / 3)


def test_a_report_survives_json_and_shows_names_as_text(capsys):
    names = ("[red]a[/red]", ":smile: [/]")
    report = compare(trace_of((0, 4, 10), (8, 2, 4), proposers=names), 1)
    assert (report.format, report.tasks, report.seconds, report.load) == (1, 2, 8, 0.75)
    assert msgspec.json.decode(msgspec.json.encode(report), type=Report) == report
    console().print(render(report))
    printed = capsys.readouterr().out
    assert all(name in printed for name in names)
    assert all(result.label in printed for result in report.policies.values())
