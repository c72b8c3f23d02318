"""The `nodes` suite at a small size: shapes and counts, never times."""

import pytest

from benchmarks.harness import Skipped
from benchmarks.suites import nodes


def test_it_measures_the_gain_the_calls_the_moves_and_the_load_on_the_store():
    findings = list(nodes.run(quick=True))
    if isinstance(findings[0], Skipped):
        pytest.skip(findings[0].why)
    assert all(len(row) == len(each.columns) for each in findings for row in each.rows.values())
    gain, calls, commits, moves, idle = (each.rows for each in findings)
    rows = [gain["two nodes, durable"], *calls.values(), *commits.values()]
    assert all(cell.median > 0 for row in rows for cell in row)
    assert [row[0] > 0 for row in moves.values()] == [False, True, True]
    assert len(idle) == 3
