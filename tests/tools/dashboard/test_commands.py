import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.tools.dashboard.test_live import ask
from unknot.cli import main
from unknot.journal.reader import read

JOURNAL = Path(__file__).parents[1] / "journal/version-1.jsonl"
APP = f"{Path(__file__).parents[1] / 'served_app.py'}:setup"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UNKNOT_NATS", raising=False)


@contextmanager
def running(*arguments, **variables):
    """Yields the process and the URL on its first line, and then stops it with Ctrl-C."""
    command = [sys.executable, "-m", "unknot", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        try:
            yield process, re.search(r"http://\S+", process.stderr.readline())[0]
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), "Traceback" in process.stderr.read()) == (0, False)
        finally:
            process.kill()


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert (exit_.value.code, out, err.count("\n")) == (2, "", 1)
    return err


def test_a_journal_is_served_and_opened():
    with running("dashboard", JOURNAL, BROWSER="echo") as (process, url):
        assert process.stdout.readline().strip() == url
        status, page = ask(url, "/")
        assert (status, b"alpha/reviewer.comment" in page) == (200, True)
        assert ask(url, "/", Host="other.test")[0] == 400


def test_serve_shows_and_records_its_domains():
    with running("serve", APP, "--dashboard", "--journal", "app.jsonl") as (process, url):
        assert "ready" in process.stderr.readline()
        assert json.loads(ask(url)[1])["run"]["subtitle"] == "ticketed mode"
    assert list(read(Path("app.jsonl")))[-1].domains == ["alpha"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dashboard"], "name a journal"),
        (["dashboard", "gone.jsonl", "--no-browser"], "gone.jsonl cannot be read"),
        (["dashboard", "gone.jsonl", "--html", "new.html"], "gone.jsonl cannot be read"),
        (["dashboard", "gone.jsonl", "--html", "kept"], "gone.jsonl cannot be read"),
        (["dashboard", "kept", "--html", "./kept"], "would overwrite the input"),
        (["replay", "kept", "--html", "kept"], "would overwrite the input"),
        (["dashboard", "--html", "kept", JOURNAL], "would overwrite kept, which is not a page"),
        (["replay", "--html", "kept", "other.csv"], "would overwrite kept, which is not a page"),
        (["replay", "--html", "kept"], "would overwrite kept, which is not a page"),
        (["demo", "--html", "kept"], "would overwrite kept, which is not a page"),
        (["dashboard", JOURNAL, "--html", "new.html", "--since", "noon"], "such as 14:05"),
        (["dashboard", JOURNAL, "--html", "new.html", "--since", "9d"], "they run from 20"),
        (["dashboard", JOURNAL, "--html", "new.html", "--since", "2s", "--until", "1s"], "after"),
        (["dashboard", "kept", "--html", "new.html"], "a time that no clock gives"),
        (["dashboard", JOURNAL, "--html", "new.html", "--port", "1"], "drop --port"),
        (["dashboard", JOURNAL, "--port", "70000"], "from 0 to 65535"),
        (["demo", "--html", "no/folder.html"], "cannot write no/folder.html: No such file"),
        (["replay", "--html", "."], "cannot write .: Is a directory"),
        (["serve", APP, "--journal", "no/folder"], "--journal cannot write no/folder: No such"),
        (["serve", APP, "--dashboard-port", "1"], "no effect without --dashboard"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `serve` would keep the handlers
    kept = '{"kind":"journal.start","version":1,"unix_time":1e300,"mode":"off","time":0}'
    Path("kept").write_text(kept)
    assert cause in refusal(capsys, *arguments)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": kept}


def test_only_a_file_of_the_commands_own_kind_is_written_to(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    theirs = "<!doctype html><html><title>Our shop</title></html>"
    Path("index.html").write_text(theirs)
    assert "not a page" in refusal(capsys, "dashboard", JOURNAL, "--html", "index.html")
    assert "is no journal" in refusal(capsys, "serve", APP, "--journal", "index.html")
    assert Path("index.html").read_text() == theirs
    Path("ours.html").touch()
    for _ in range(2):
        main(["dashboard", str(JOURNAL), "--html", "ours.html"])
    assert b"alpha/reviewer.comment" in Path("ours.html").read_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        ["dashboard", JOURNAL, "--no-browser", "--port"],
        ["serve", APP, "--dashboard", "--dashboard-port"],
    ],
)
def test_a_port_in_use_gets_one_line(arguments, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "it is in use" in refusal(capsys, *arguments, taken.getsockname()[1])


@pytest.mark.parametrize(
    "arguments",
    [
        ["demo", "--html", "x"],
        ["replay", "--html", "x"],
        ["dashboard", JOURNAL, "--no-browser"],
        ["serve", APP, "--dashboard"],
    ],
)
def test_a_missing_extra_is_named(arguments, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    monkeypatch.delitem(sys.modules, "unknot.dashboard")
    assert 'pip install ".[dashboard]"' in refusal(capsys, *arguments)


def test_recording_a_replay_changes_none_of_its_figures(capsys):
    reports = []
    for options in ([], ["--html", "page.html"]):
        main(["replay", "--hours", "0.2", "--load", "1.5", "--take-counters", "--json", *options])
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]
