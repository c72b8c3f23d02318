"""Real NATS servers for tests. Without the program, a test that starts one is skipped.

    with NatsServer(config_text) as server:  # .url, .port, .log, .stop(), .start(), .restart()
    with NatsCluster() as cluster:           # .urls, .nodes

The fixture `nats_server` is a default server of the test's own.
"""

import os

import pytest

from tests.support import nats_server as launcher


def require_nats_server():
    if launcher.PROGRAM is None:
        if os.environ.get("UNKNOT_NO_SKIPS"):
            pytest.fail(launcher.MISSING, pytrace=False)
        pytest.skip(launcher.MISSING)


class NatsServer(launcher.NatsServer):
    def __enter__(self):
        require_nats_server()
        return super().__enter__()


class NatsCluster(launcher.NatsCluster):
    def __enter__(self):
        require_nats_server()
        return super().__enter__()


@pytest.fixture
def nats_server():
    with NatsServer() as server:
        yield server
