"""The suites and the soak at small sizes: counts and shapes, never times."""

import json

import pytest

import unknot
from benchmarks import soak
from benchmarks.harness import Table
from benchmarks.suites import admission, observing, overhead, recovery, scaling


def tables_of(suite):
    return {
        table.key: {
            label: dict(zip(table.columns, cells, strict=True))
            for label, cells in table.rows.items()
        }
        for table in suite.run(quick=True)
        if isinstance(table, Table)
    }


def test_overhead_covers_each_workload_in_each_mode():
    tables = tables_of(overhead)
    messages = {
        label: row["control messages per 100 calls"] for label, row in tables["overhead"].items()
    }
    assert len(messages) == 5 * 4
    assert [count for label, count in messages.items() if label.endswith(", off")] == [0] * 5
    assert messages["100 askers, ticketed"] == 0
    # A pipeline that set off no probe would show nothing.
    assert tables["overhead-slow"]["50 ms"]["control messages per 100 calls"] > 0
    assert len(tables["overhead-timer"]) == 4


def test_observing_compares_each_way_of_watching_with_none():
    tables = tables_of(observing)
    assert [len(row) for row in tables["observing"].values()] == [3] * 5


def test_recovery_fails_one_call_where_a_timeout_fails_three():
    tables = tables_of(recovery)
    delayed = tables["recovery-delay"]
    failed = {label: row["failed calls per knot"].median for label, row in delayed.items()}
    assert failed == {"5 ms, ticketed": 1, "5 ms, coordinated": 1, "5 ms, a 2 s timeout": 3}
    virtual = {column: figure.median for column, figure in delayed["5 ms, ticketed"].items()}
    assert virtual["probing, ms"] == pytest.approx(20)  # a round trip to each other domain
    assert virtual["waiting, ms"] >= 5 + 2  # the closing call's trip, and probe_after
    assert tables["recovery-domains"]["in 1, ticketed"]["messages per knot"].median == 0
    assert tables["recovery-knots"]["10 at once, ticketed"]["bytes per knot"].median > 0
    assert len(tables["recovery-ring"]) == 4


def test_scaling_measures_four_jobs_and_finds_idle_actors_idle():
    tables = tables_of(scaling)
    assert len(tables["scaling"]) == 4
    assert all(row["large, KiB"] > row["small, KiB"] > 0 for row in tables["scaling"].values())
    idle = tables["scaling-idle"]["2,000 actors"]
    assert (idle["timers"], idle["tasks"]) == (0, 0)


def test_admission_counts_in_plain_calls():
    tables = tables_of(admission)
    assert len(tables["admission"]) == 6
    assert tables["admission"]["a plain call"]["plain calls"].median == 1


def test_the_soak_does_every_kind_of_work(capsys):
    status = soak.main(["--minutes", "0.002", "--json"])
    report = json.loads(capsys.readouterr().out)
    kinds = {"calls", "cancels", "streams", "knots", "delegations", "keys", "spawns"}
    assert {kind for kind, count in report["done"].items() if count} == kinds
    assert len(report["samples"]) == 3
    assert status == (0 if report["flat"] else 1)


def test_the_soak_sees_a_leak():
    leaked = []
    report = unknot.run(soak.soak, 0.0, 3, lambda _: leaked.extend([] for _ in range(50_000)))
    assert not report.flat
    assert "objects" in [each.measure for each in report.growth if each.found > each.at_most]


def test_growth_while_warming_up_is_no_leak():
    samples = [soak.Sample(n, *[1000 * min(n + 1, 3)] * 3) for n in range(9)]
    assert [each.found for each in soak.growth(samples)] == [0, 0, 0]


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf", "ten"])
def test_the_soak_refuses_a_bad_length_in_one_line(minutes, capsys):
    with pytest.raises(SystemExit) as refusal:
        soak.main(["--minutes", minutes])
    (line,) = capsys.readouterr().err.splitlines()
    assert refusal.value.code == 2
    assert "--minutes" in line
