"""`unknot ps`, `abort` and `drain`, against live apps on loopback."""

import asyncio
import json
import socket
import threading
import time
from contextlib import closing

import pytest

from tests.tools.dashboard.apps import DETECT
from tests.tools.dashboard.pages import live_app
from tests.tools.dashboard.test_commands import APP, JOURNAL, refusal, running
from tests.tools.dashboard.test_live import ask
from unknot import tell
from unknot.actors.api import long_turns
from unknot.cli import main
from unknot.dashboard import controls, live

TOKEN = "a-token-for-these-tests"


@pytest.fixture(autouse=True)
def _with_the_token(monkeypatch):
    monkeypatch.setenv("UNKNOT_OPERATOR_TOKEN", TOKEN)
    monkeypatch.delenv("UNKNOT_NATS", raising=False)


@pytest.fixture
def unknot(capsys):
    def run(*arguments):
        main(arguments)
        return capsys.readouterr().out

    return run


@pytest.fixture
def status_when(unknot):
    def status_when(url, is_ready):
        deadline = time.monotonic() + 60
        while not is_ready(status := json.loads(unknot("ps", url, "--json"))):
            assert time.monotonic() < deadline, status
            time.sleep(0.02)
        return status

    return status_when


async def backed_up(cast):
    await cast.spawn("a/[bold]slow")
    for _ in range(501):
        await tell(cast.refs["a/[bold]slow"].work, 3600)


def test_ps_shows_a_knot_and_a_stuck_turn_which_abort_and_drain_end(
    unknot, status_when, monkeypatch
):
    monkeypatch.setattr(long_turns, "STUCK_AFTER", 0.1)
    with live_app(recovery=DETECT, token=TOKEN) as (url, play):
        play(backed_up)
        play(lambda cast: cast.ring("a/x", "b/y"))
        status = status_when(url, lambda status: status["knots"] and status["stuck"])
        call_id, (turn,) = status["knots"][0]["calls"][0]["call_id"], status["stuck"]
        assert (status["version"], status["verdicts"][1]["headline"]) == (1, "1 turn is stuck")
        assert turn["awaits_at"].endswith("in Agent.work")

        text = unknot("ps", url)
        lines = [" ".join(line.split()) for line in text.splitlines()]
        assert f"awaits at {turn['awaits_at']}" in lines
        assert any(line.startswith(f"{call_id} ") for line in lines)
        assert any(line.startswith("a/[bold]slow 0.0 1/1 500 ") for line in lines)
        assert ("500 calls: 500 × work from a" in text, "  stack " in text) == (True, False)
        assert "  stack " in unknot("ps", url, "--stacks")

        assert unknot("abort", url, call_id) == f"aborted {call_id}\n"
        status_when(url, lambda status: not status["knots"])
        with pytest.raises(SystemExit, match=r"no call .* is open"):
            unknot("abort", url, call_id)
        assert unknot("drain", url).startswith("drained")
        status_when(url, lambda status: status["verdicts"][0]["headline"] == "No deadlock")


def queued(play):
    async def count(cast):
        return cast.federation.snapshot().counters.queued

    return play(count)


def test_nothing_acts_without_the_apps_own_token_or_for_a_web_page(capsys, monkeypatch):
    with live_app() as (url, play):
        play(backed_up)
        assert "started without an operator's token" in refusal(capsys, "drain", url)
        assert ask(url, "/drain", "POST", Authorization="Bearer None")[0] == 403
        assert queued(play) == 500
    with live_app(token=TOKEN) as (url, play):
        play(backed_up)
        right = {"Authorization": f"Bearer {TOKEN}"}
        for path in ("/drain", "/abort?call_id=x"):
            assert ask(url, path, "POST")[0] == 401
            assert ask(url, path, "GET", **right)[0] == ask(url, path, "OPTIONS")[0] == 405
            assert ask(url, path, "POST", Origin=url.rstrip("/"), **right)[0] == 403
            assert ask(url, path, "POST", Host="other.test", **right)[0] == 400
        assert all(TOKEN.encode() not in ask(url, path)[1] for path in ("/", "/update", "/status"))
        for token, cause in [(TOKEN.upper(), "not the app's"), ("short", "16 to"), ("", "set UNK")]:
            monkeypatch.setenv("UNKNOT_OPERATOR_TOKEN", token)
            assert cause in refusal(capsys, "drain", url)
        assert queued(play) == 500


def test_the_token_is_never_sent_unencrypted_to_another_host(capsys, monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: pytest.fail("it connected"))
    assert "unencrypted" in refusal(capsys, "drain", "http://app.test:8000")


def test_a_blocked_loop_is_named_and_a_refused_drain_never_runs(capsys, status_when, monkeypatch):
    monkeypatch.setattr(live, "BLOCKED_AFTER", 0.0)
    monkeypatch.setattr(controls, "SECONDS_TO_BEGIN", 0.05)
    gate = threading.Lock()

    def blocker():
        with gate:
            pass

    async def block(cast):
        asyncio.get_running_loop().call_later(0.05, blocker)

    with live_app(token=TOKEN) as (url, play):
        play(backed_up)
        with gate:
            play(block)
            status = status_when(url, lambda status: "blocker" in status["blocked_at"][-1])
            assert "event loop is blocked" in status["verdicts"][0]["headline"]
            assert "nothing was done" in refusal(capsys, "drain", url)
        assert [queued(play) for _ in range(2)] == [500, 500]


def test_serve_takes_its_token_from_the_environment(unknot):
    with running("serve", APP, "--dashboard") as (process, url):
        assert "ready" in process.stderr.readline()
        assert unknot("drain", url).startswith("drained")


def test_a_url_that_is_no_live_dashboard_gets_its_cause(capsys):
    with closing(socket.socket()) as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "no answer from" in refusal(capsys, "ps", f"127.0.0.1:{unheard.getsockname()[1]}")
    for url in ("ftp://127.0.0.1", "http://127.0.0.1:port", "http://"):
        assert "is not a dashboard's URL" in refusal(capsys, "ps", url)
    with running("dashboard", JOURNAL, "--no-browser") as (_, url):
        assert "is not a live dashboard" in refusal(capsys, "ps", url)
