import asyncio
import json
import logging
import signal
import socket
import threading
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.tools.dashboard.apps import DETECT, Cast
from unknot import Federation
from unknot.dashboard import live, serve
from unknot.dashboard.server import MAX_CLIENTS


def ask(url, path="/update", method="GET", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


async def until(url, is_ready):
    async with asyncio.timeout(60):
        while not is_ready(update := json.loads(ask(url)[1])):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return update


async def test_it_answers_reads_from_its_own_hosts_while_the_apps_loop_is_blocked():
    async with Federation() as federation, serve(federation, allowed_hosts=["ops.test"]) as url:
        assert urlsplit(url).hostname == "127.0.0.1"
        hosts = {"localhost:1": 200, "ops.test": 200, "other.test": 400, "localhost.test": 400}
        assert {host: ask(url, Host=host)[0] for host in hosts} == hosts
        assert ask(url, "/", Host="other.test")[0] == 400
        assert {ask(url, method=method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
        assert (ask(url, "/page.py")[0], ask(url, "/update?after=x")[0]) == (404, 400)
        silences = [json.loads(ask(url)[1])["silent_for"] for _ in range(2)]
        assert 0 < silences[0] < silences[1]


async def test_it_leaves_signals_logs_and_threads_as_they_were(caplog):
    def state():
        access = logging.getLogger("uvicorn.access")
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), access.propagate

    caplog.set_level(logging.INFO, "uvicorn.access")
    before = state()
    async with Federation() as federation, serve(federation) as url:
        assert (ask(url)[0], state()) == (200, before)
    assert [each for each in caplog.records if each.name == "uvicorn.access"] == []
    assert [each for each in threading.enumerate() if each.name.startswith("unknot")] == []
    async with Federation() as federation, serve(federation, port=urlsplit(url).port) as again:
        assert again == url


async def test_a_port_in_use_and_bad_settings_are_named():
    async with Federation() as federation:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
            with pytest.raises(OSError, match=f"port {port} of 127.0.0.1: it is in use"):
                await serve(federation, port=port).__aenter__()
        for settings in ({"port": 70000}, {"allowed_hosts": "x"}, {"interval": 0}, {"host": ""}):
            with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
                await serve(federation, **settings).__aenter__()


async def test_clients_past_the_limit_are_turned_away_and_do_not_hold_up_the_exit():
    with ExitStack() as idle:
        async with Federation() as federation, serve(federation) as url:
            address = "127.0.0.1", urlsplit(url).port
            for _ in range(MAX_CLIENTS):
                idle.enter_context(socket.create_connection(address))
            assert ask(url)[0] == 503
            for _ in range(MAX_CLIENTS + 1):
                idle.enter_context(socket.create_connection(address))
            with pytest.raises(ConnectionError):
                ask(url)


async def test_a_page_is_sent_only_the_moments_that_it_lacks_and_old_ones_go(monkeypatch):
    monkeypatch.setattr(live, "KEEPS_SECONDS", 0.5)
    federation = Federation(recovery=DETECT, shutdown=0)
    async with federation, serve(federation, interval=0.01) as url:
        first = json.loads(ask(url)[1])["kept"][0]
        await Cast(federation).ring("a/x", "a/y")
        kept = (await until(url, lambda update: update["run"]["moments"][-1]["knots"]))["kept"]
        update = json.loads(ask(url, f"/update?after={kept[-1]}")[1])
        sent = [moment["id"] for moment in update["run"]["moments"]]
        assert sent == [number for number in update["kept"] if number > kept[-1]]
        await until(url, lambda update: first not in update["kept"])


async def test_a_flood_of_events_is_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(live, "MAX_PENDING", 2)
    async with Federation() as federation, serve(federation, interval=3600) as url:
        events = []
        federation.subscribe(events.append)
        await Cast(federation).overload("a/executor")

        def is_all_counted(update):
            totals = update["run"]["totals"]
            shown = sum(totals.values()) - totals.get("journal.dropped", 0)
            return shown + update["run"]["dropped"] == len(events)

        assert (await until(url, is_all_counted))["run"]["dropped"] > 0
