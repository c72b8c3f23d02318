"""A domain spread over processes, on NATS and Postgres: its gain, its costs and its moves."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec

import uvloop

from benchmarks.harness import Finding, Skipped, Table
from tests.support import nats_server, postgres_server

SETTINGS = "shared_preload_libraries=pg_stat_statements", "max_connections=300"


def tables(postgres: postgres_server.PostgresServer, database: str, quick: bool) -> list[Table]:
    """It restarts the server with `SETTINGS`."""
    from benchmarks.spreading import measure  # needs the extras

    postgres.stop()
    postgres.start(*SETTINGS)
    with nats_server.NatsServer() as nats:
        return uvloop.run(measure(nats, postgres.url(database), quick))


def run(quick: bool) -> Iterator[Finding]:
    for server, module in ((nats_server, "nats"), (postgres_server, "asyncpg")):
        if server.PROGRAM is None:
            yield Skipped("nodes", server.MISSING)
            return
        if not find_spec(module):
            yield Skipped("nodes", 'needs two extras: pip install ".[nats,postgres]"')
            return
    if sys.platform != "linux":
        yield Skipped("nodes", "needs Linux, whose /proc gives the servers' CPU time")
        return
    with postgres_server.PostgresServer() as postgres:
        yield from tables(postgres, "postgres", quick)
