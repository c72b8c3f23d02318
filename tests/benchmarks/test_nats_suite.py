"""The `nats` suite at a small size: shapes, never times."""

from benchmarks.harness import Skipped, Table
from benchmarks.suites import nats
from tests.nats_server import require_nats_server
from tests.support import nats_server


def test_it_measures_calls_beside_bare_requests_and_knots_under_each_flood():
    require_nats_server()
    findings = list(nats.run(quick=True))
    calls, knots = (each.rows for each in findings if isinstance(each, Table))
    assert all(cell.median > 0 for name in ("unknot", nats.BARE) for cell in calls[name])
    assert [row[2].median > 0 for row in knots.values()] == [False, True, True, True]


def test_it_is_skipped_without_a_server(monkeypatch):
    monkeypatch.setattr(nats_server, "PROGRAM", None)
    assert list(nats.run(quick=True)) == [Skipped("nats", nats_server.MISSING)]
