"""`unknot serve`, as real processes that get real signals."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nats
import pytest
from msgspec import msgpack

import unknot
from tests.nats_server import NatsServer
from tests.tools.served_app import Worker
from tests.transport.secured import SECRET, Certificates, Operator, documented_server, url_of
from unknot import Federation, Recovery
from unknot.cli import main
from unknot.transport.nats import NatsTransport
from unknot.transport.nats.claims import NameClaim

APP = Path(__file__).with_name("served_app.py")


class Served(subprocess.Popen):
    said = ""

    def wait_for(self, text):
        while text not in self.said:
            line = self.stderr.readline()
            assert line, f"it ended without saying {text!r}:\n{self.said}"
            self.said += line

    def end(self):
        self.said += self.stderr.read()
        return self.wait()


@contextmanager
def serving(function, *options, app=APP, **variables):
    command = [sys.executable, "-m", "unknot", "serve", f"{app}:{function}", *map(str, options)]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Served(command, env=os.environ | variables, **pipes) as served:
        try:
            yield served
        finally:
            served.kill()


def refusal(function, *options):
    with serving(function, *options) as served:
        assert (served.end(), served.said.count("\n")) == (2, 1), served.said
    assert SECRET not in served.said
    return served.said


@pytest.fixture(autouse=True)
def _no_outside_server(monkeypatch):
    monkeypatch.delenv("UNKNOT_NATS", raising=False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_until_a_signal_and_then_stops_the_actors(number):
    with serving("two") as served:
        served.wait_for("ready, hosting alpha, beta in this process only")
        served.wait_for("ERROR unknot: alpha/worker.fail failed")
        served.send_signal(number)
        assert served.end() == 0
    assert served.said.splitlines()[-4:] == [
        f"unknot: {number.name}: shutting down; signal again to stop at once",
        "beta/worker stopped",
        "alpha/worker stopped",
        "unknot: stopped",
    ]


def test_accepted_work_finishes_after_the_signal():
    async def call(served, url):
        async with Federation(transport=NatsTransport(url)) as federation:
            worker = (await federation.domain("client")).ref(Worker, "alpha/worker")
            answer = asyncio.ensure_future(worker.finish_when_told())
            await asyncio.to_thread(served.wait_for, "working")
            served.terminate()
            served.wait_for("shutting down")
            served.stdin.close()
            return await answer

    with (
        documented_server() as server,
        serving("setup", "--shutdown", 60, UNKNOT_NATS=url_of(server, "alpha")) as served,
    ):
        served.wait_for("ready, hosting alpha over NATS")
        assert "already running" in refusal("setup", "--nats", url_of(server, "alpha"))
        assert unknot.run(call, served, url_of(server, "client")) == "finished"
        assert served.end() == 0
    assert SECRET not in served.said


def test_work_that_outlasts_the_shutdown_time_is_cancelled():
    with serving("hanging", "--shutdown", 0) as served:
        served.wait_for("ready")
        served.terminate()
        assert served.end() == 0
    assert "alpha/worker stopped" in served.said


def test_a_second_signal_stops_it_at_once():
    with serving("hanging", "--shutdown", 1000) as served:
        served.wait_for("ready")
        served.terminate()
        served.wait_for("shutting down")
        served.send_signal(signal.SIGINT)
        assert served.end() == 130


def test_a_second_signal_stops_it_while_an_actor_blocks_the_loop():
    with serving("blocking") as served:
        served.wait_for("blocking")
        served.send_signal(signal.SIGINT)
        served.terminate()
        assert served.wait(50) in (130, 143)


def test_a_signal_during_setup_stops_what_has_started():
    with serving("endless") as served:
        served.wait_for("setting up")
        served.send_signal(signal.SIGINT)
        assert served.end() == 0
    assert served.said.splitlines()[2:] == ["alpha/worker stopped", "unknot: stopped"]


def test_it_shows_warnings_and_exits_if_it_loses_its_name(nats_server):
    async def claim_it_first():
        async with await nats.connect(nats_server.url) as rival:
            await rival.publish("unknot.alpha.beta.control", b"nonsense")
            await rival.publish(
                "unknot.alpha.alpha.control", msgpack.encode(NameClaim("rival", False, 0, 0, "x"))
            )
            await rival.flush()

    with serving("setup", "--nats", nats_server.url) as served:
        served.wait_for("ready")
        unknot.run(claim_it_first)
        assert served.end() == 2
    assert "WARNING unknot: message.refused" in served.said
    assert "Traceback" not in served.said
    assert served.said.splitlines()[-1].startswith("unknot: another process was already running")


def test_servers_prefix_and_mode_are_used(nats_server, unused_url):
    async def call():
        transport = NatsTransport(nats_server.url, prefix="acme.test")
        recovery = Recovery("coordinated", coordinator="beta")
        async with Federation(transport=transport, recovery=recovery) as federation:
            worker = (await federation.domain("client")).ref(Worker, "alpha/worker")
            return await worker.relay("beta/worker")

    options = ["--nats", unused_url, "--nats", nats_server.url, "--prefix", "acme.test"]
    with serving("two", *options, "--mode", "coordinated", "--coordinator", "beta") as served:
        served.wait_for("hosting alpha, beta over NATS")  # and no domain named coordinator
        assert unknot.run(call) == "alpha/worker"


def test_a_client_certificate_and_a_creds_file_log_in(tmp_path):
    operator, certificates = Operator(), Certificates(tmp_path)
    operator.write_creds(tmp_path / "alpha.creds", "alpha")
    tls = certificates.config().partition("authorization {")[0]
    with NatsServer(tls + operator.config()) as server:
        options = ["--nats", server.url, "--credentials", tmp_path / "alpha.creds"]
        options += ["--tls-ca", tmp_path / "ca.pem"]
        assert "cannot connect" in refusal("setup", *options)
        options += ["--tls-cert", tmp_path / "client.pem", "--tls-key", tmp_path / "client.key"]
        with serving("setup", *options) as served:
            served.wait_for("ready")


@pytest.fixture
def unused_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"nats://127.0.0.1:{unused.getsockname()[1]}"


def test_an_unreachable_server_gets_one_line(unused_url):
    line = refusal("setup", "--nats", unused_url.replace("://", f"://alpha:{SECRET}@"))
    assert f"cannot connect to NATS at {unused_url}: connection refused" in line


def test_a_refused_login_gets_one_line():
    with documented_server() as server:
        assert "refused the login" in refusal("setup", "--nats", url_of(server, "alpha", SECRET))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("failing", "KeyError: 'no model at postgres://***@db"),
        ("exiting", "SystemExit: 0 (at "),
        ("empty", "made no domain"),
    ],
)
def test_a_failing_setup_gets_one_line(function, cause):
    assert cause in refusal(function)


URL = f"nats://alpha:{SECRET}@127.0.0.1:1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([URL], "nats://***@127.0.0.1:1"),
        (["--nats", "http://127.0.0.1:1"], "nats://user:password@host:4222"),
        ([f"--nast={URL}"], "--nast"),
        (["--nats", ""], "NATS URL"),
        (["--nats", f"http://alpha:{SECRET}@127.0.0.1"], "must begin with nats://"),
        (["--nats", f"nats://alpha:{SECRET}"], "no valid host"),
        (["--nats", URL, "--prefix", "a b"], "cannot be a prefix"),
        (["--nats", URL, "--credentials", "missing.creds"], "missing.creds"),
        (["--nats", URL, "--tls-ca", "missing.pem"], "--tls-ca"),
        (["--nats", URL, "--tls-ca", str(APP)], "--tls-ca"),
        (["--nats", URL, "--tls-cert", str(APP)], "--tls-cert"),
        (["--nats", URL, "--tls-key", str(APP)], "give --tls-cert too"),
        (["--prefix", "acme"], "need --nats"),
        (["--mode", "autonomous"], "ticketed"),
        (["--coordinator", "alpha"], "--mode coordinated"),
        (["--shutdown", "nan"], "shutdown must be"),
        (["--store", f"host=127.0.0.1 password={SECRET}"], "write a postgresql:// URL"),
        (["--store", "new.db", "--journal", "./new.db"], "name the same file"),
        ([], "must take one argument"),
    ],
)
def test_bad_options_get_one_line_with_no_secret(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit) as exit_:
        main(["serve", "tests.tools.served_app:no_argument", *arguments])
    line = capsys.readouterr().err
    assert (exit_.value.code, line.count("\n")) == (2, 1)
    assert cause in line
    assert SECRET not in line


def test_the_app_in_the_docs_is_served(tmp_path):
    page = (APP.parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    (tmp_path / "app.py").write_text(page.split("```python")[1].partition("```")[0])
    with serving("setup", "--store", tmp_path / "shop.db", app=tmp_path / "app.py") as served:
        served.wait_for("unknot: ready, hosting shop")


def test_a_missing_extra_is_named():
    code = "import sys, unknot.cli; sys.modules['nats'] = None; unknot.cli.main()"
    command = [sys.executable, "-c", code, "serve", f"{APP}:setup", "--nats", URL]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[nats]"' in done.stderr


def test_errors_and_carried_variables_are_named_from_the_module():
    with serving("refusing", "--error", "Refused", "--carry", "REQUEST_ID") as served:
        served.wait_for("refused r1")
    assert "--error takes a name" in refusal("refusing", "--error", "Missing")
