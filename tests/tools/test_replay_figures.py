"""What admission must achieve, on shorter workloads than benchmarks/admission_figures.py runs.

The Azure traces run whole: their load is uneven, so no part of the hour stands for it.
"""

from types import SimpleNamespace

from benchmarks import admission_figures as figures
from tests.support.traces import TRACES, needs_traces
from unknot.replay import baselines, workloads
from unknot.replay.driver import DEFAULT_ERROR_BUDGET as BUDGET
from unknot.replay.driver import drive
from unknot.replay.report import measure


def report_of(trace, **settings):
    """As `compare` gives, with only the baselines that these tests name."""
    runs = {
        "admission": drive(trace, 8, **settings),
        "rule_60s_fifo": baselines.trailing_rule(trace, 8),
        "queue_cap": baselines.queue_cap(trace, 8, 8),
    }
    return SimpleNamespace(policies={name: measure("", trace, run) for name, run in runs.items()})


def totals(trace):
    return measure("", trace, drive(trace, 8)).total


@needs_traces
def test_azure_pair():
    ours = totals(figures.azure(TRACES, "code", "conv"))
    assert ours.missed_share <= 0.003
    assert ours.refused_share <= 0.12
    assert ours.goodput >= 0.88


@needs_traces
def test_calm_azure_traffic_is_let_in():
    assert totals(figures.azure(TRACES, "conv")).refused_share <= 0.01


def test_bursts():
    report = report_of(workloads.bursts(8, 0.85, 1, 7200))
    ours, rule = (report.policies[name].total for name in ("admission", "rule_60s_fifo"))
    assert 20 * ours.missed <= rule.missed
    assert ours.refused_share <= 0.2


def test_bursts_with_counters_taken():
    report = report_of(workloads.bursts(8, 0.85, 1, 7200), take_counters=True)
    ours = report.policies["admission"].total
    assert ours.countered > 0
    assert ours.refused_share + ours.countered_share <= 0.25
    assert ours.missed_share <= BUDGET


def test_service_time_that_doubles_stays_within_the_budget():
    report = report_of(figures.slowed(workloads.bursts(8, 0.85, 1, 3600)))
    assert report.policies["rule_60s_fifo"].total.missed_share > BUDGET
    assert report.policies["admission"].total.missed_share <= BUDGET


def test_a_contract_shelters_a_calm_proposer_from_a_flood():
    report = report_of(workloads.flood(8, 0.85, 1, 1500))
    assert report.policies["queue_cap"].proposers["calm"].refused_share > 0.5
    calm = report.policies["admission"].proposers["calm"]
    assert calm.refused_share <= 0.01
    assert calm.missed_share <= BUDGET


def test_probes_do_not_spend_more_than_the_budget_on_a_heavy_tail():
    assert totals(figures.heavy_tailed(figures.short_bursts())).missed_share <= BUDGET


def test_a_heavy_tail_that_the_budget_can_bear_is_let_in():
    trace = figures.pareto()
    cap = measure("", trace, baselines.queue_cap(trace, 8, 24)).total
    ours = totals(trace)
    assert max(ours.missed_share, cap.missed_share) <= BUDGET
    assert ours.goodput >= cap.goodput - 0.01


def test_a_group_of_four_does_nearly_as_well_as_one_executor():
    trace = workloads.bursts(8, 0.85, 1, 3600)
    grouped = figures.four_executors(trace)
    assert grouped.goodput >= totals(trace).goodput - 0.03
    assert grouped.missed_share <= BUDGET
