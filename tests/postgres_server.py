"""Real PostgreSQL servers for tests. Without the program, a test that needs one is skipped.

The fixture `postgres_server` is shared by a process's tests, which each take an `empty_database()`.
A test that stops it must start it again.
"""

import os

import pytest

from tests.support import postgres_server as launcher


def _need(program, missing):
    if program is None:
        if os.environ.get("UNKNOT_NO_SKIPS"):
            pytest.fail(missing, pytrace=False)
        pytest.skip(missing)


def need_pgbouncer():
    _need(
        launcher.PGBOUNCER, "needs PgBouncer: `apt install pgbouncer` or `brew install pgbouncer`"
    )


@pytest.fixture(scope="session")
def postgres_server():
    _need(launcher.PROGRAM, launcher.MISSING)
    with launcher.PostgresServer(fsync=False) as server:
        yield server
