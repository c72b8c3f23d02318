"""The `deploys` suite at a small size: shapes, never times."""

from benchmarks.harness import Table
from benchmarks.suites import deploys
from tests.nats_server import require_nats_server


def test_it_measures_postgres_and_the_pause_of_a_handover(postgres_server):
    require_nats_server()
    url = postgres_server.url(postgres_server.empty_database())
    findings = [*deploys.throughput(url, quick=True), *deploys.takeovers(url, quick=True)]
    rates, pauses = (each.rows for each in findings if isinstance(each, Table))
    assert all(cell.median > 0 for cell in [*rates["unknot"], *pauses["Postgres"]])
