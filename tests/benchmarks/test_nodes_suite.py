"""The `nodes` suite at a small size: shapes and counts, never times."""

import sys

import pytest

from benchmarks.suites import nodes
from tests.nats_server import require_nats_server


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_measures_the_gain_the_calls_the_moves_and_the_load_on_the_store(postgres_server):
    require_nats_server()
    try:
        findings = nodes.tables(postgres_server, postgres_server.empty_database("nodes"), True)
    finally:
        postgres_server.stop()
        postgres_server.start()
    assert all(len(row) == len(each.columns) for each in findings for row in each.rows.values())
    gain, calls, commits, moves, idle = (each.rows for each in findings)
    rows = [gain["two nodes, durable"], *calls.values(), *commits.values()]
    assert all(cell.median > 0 for row in rows for cell in row)
    assert [row[0] > 0 for row in moves.values()] == [False, True, True]
    assert len(idle) == 3
