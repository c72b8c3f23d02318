import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools import explored_app
from unknot.cli import main

CYCLE = "alpha/agent.work -> beta/agent.work -> alpha/agent.work"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, as the current directory. What is imported from it is forgotten after."""
    shutil.copy(explored_app.__file__, tmp_path / "app.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def explore(capsys):
    def run(line):
        status = 0
        try:
            main(["explore", *shlex.split(line)])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


def shell(line, **options):
    """As typed, with the installed program, in a new process."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "TERM": "xterm"}
    return subprocess.run(line, shell=True, env=env, text=True, stdout=subprocess.PIPE, **options)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_a_sound_app_exits_with_0(explore):
    assert explore("app:sound --seeds 5") == (0, "5 runs: 0 deadlocked, 0 failed.\n", "")


def test_a_cycle_is_printed_once_however_many_seeds_show_it(explore):
    status, out, _ = explore("app:forgiving --seeds 30")
    assert (status, out.count(CYCLE), out.count("repeat: unknot explore app:forgiving")) == (
        1,
        1,
        1,
    )
    status, out, _ = explore("app:forgiving --seeds 30 --json --allow-deadlocks")
    report = json.loads(out)
    [deadlock] = report["deadlocks"]
    assert (status, report["version"], report["runs"], report["failures"]) == (0, 1, 30, [])
    assert deadlock["cycle"] == ["alpha/agent", "beta/agent"]
    assert 1 < deadlock["runs"] == report["deadlocked_runs"] < 30


@pytest.mark.parametrize("mode", ["detect", "off"])
def test_an_unbroken_deadlock_is_a_hang_with_its_wait_graph(explore, mode):
    status, out, _ = explore(f"app:forgiving --seeds 4 --mode {mode} --allow-deadlocks")
    assert (status, out.count("it hangs")) == (1, 1)
    assert "alpha/agent -> beta/agent.advise (queued)" in out
    assert (CYCLE in out) == (mode == "detect")


def test_failures_at_different_places_are_told_apart(explore):
    report = json.loads(explore("app:two_faults --seeds 20 --json")[1])
    line = explored_app.two_faults.__code__.co_firstlineno
    places = sorted(failure["where"] for failure in report["failures"])
    assert places == [f"app.py:{line + 3}", f"app.py:{line + 4}"]
    assert sum(failure["runs"] for failure in report["failures"]) == report["failed_runs"] == 20


def test_the_printed_command_repeats_the_failure_in_another_process(explore, project):
    (project / "app.py").rename(project / "my app.py")
    options = "--delay 0.01:0.03 --loss 0.1 --duplicate 0.2 --mode autonomous --unsafe --limit 99"
    _, out, _ = explore(f"'my app.py:impatient' --seeds 30 {options}")
    title, message, _, repeat, *_ = out.splitlines()
    assert out.count("Failure") == 1
    assert " 30 of 30" not in title
    assert message.startswith("  TimeoutError: it took 0.")
    again = shell(repeat.removeprefix("  repeat: "))
    assert again.returncode == 1
    assert again.stdout.splitlines()[:2] == ["Failure in 1 of 1 run", message]
    assert repeat in again.stdout.splitlines()


def test_the_apps_output_shows_for_one_seed_and_never_in_the_report(explore):
    status, out, err = explore("app:sound --seed 3 --json")
    assert (status, json.loads(out)["runs"], err) == (0, 1, "the app's own output\n")


def test_an_error_message_stays_text(explore):
    assert "ValueError: [/bold] \\x1b[2J" in explore("app:shouts --seeds 1")[1]


def test_findings_are_bounded(explore):
    write(
        "many.py",
        "import random\nasync def run(_): raise KeyError(random.choices('abcdefgh', k=20))",
    )
    report = json.loads(explore("many:run --seeds 103 --json")[1])
    assert (len(report["failures"]), report["left_out"], report["failed_runs"]) == (100, 3, 103)


def test_ctrl_c_keeps_what_was_found(explore):
    write(
        "impatient_user.py",
        "import signal, app\nasync def run(federation):\n"
        "    signal.raise_signal(signal.SIGINT)\n    await app.hangs(federation)",
    )
    status, out, _ = explore("impatient_user:run")
    assert status == 130
    assert "it hangs" in out
    assert out.endswith("Interrupted after 1 run: 0 deadlocked, 1 failed.\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress():
    screen, terminal = os.openpty()
    try:
        done = shell("unknot explore app:sound --seeds 3 --json", stderr=terminal)
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(screen, 65536)
    finally:
        os.close(screen)
        os.close(terminal)
    assert b"100%" in shown
    assert json.loads(done.stdout)["runs"] == 3


@pytest.mark.parametrize(
    "target",
    [
        "./app.py:sound",
        "{project}/app.py:sound",
        "shop.checks:sound",
        "shop/checks.py:sound",
        "scripts/queue.py:sound",
        "scripts/my-check.v2.py:Suite.run",
    ],
)
def test_a_scenario_is_found_however_it_is_named(explore, project, target):
    write("shop/__init__.py", "from app import sound")
    write("shop/checks.py", "print('noise')\nfrom . import sound")
    write("scripts/neighbour.py", "from app import sound")
    write("scripts/queue.py", "from neighbour import sound")
    write("scripts/my-check.v2.py", "import app\nclass Suite: run = app.sound")
    status, out, _ = explore(f"{target.format(project=project)} --seeds 1")
    assert (status, out) == (0, "1 run: 0 deadlocked, 0 failed.\n")
    assert hasattr(sys.modules["queue"], "Queue")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "SCENARIO"),
        ("app", "module:name"),
        ("app.py", "module:name"),
        ("nowhere:run", "no module 'nowhere'"),
        ("nowhere.deep:run", "no module 'nowhere.deep'"),
        ("nowhere.py:run", "no Python file 'nowhere.py'"),
        ("app:nothing", "app has no 'nothing': its async functions are agents, busy"),
        ("app:plain", "make plain `async def`"),
        ("app:Agent", "is a class"),
        ("app:random", "async def"),
        ("app:takes_nothing", "async def takes_nothing(federation)"),
        ("app:ignores_its_federation", "started no domain"),
        ("raises:run", "importing raises raised OSError: two lines (at raises.py:2)"),
        ("needs:run", "importing needs raised ModuleNotFoundError: No module named 'absent'"),
        ("exits.py:run", "SystemExit: 0"),
        ("typo.py:run", "typo.py, line 1"),
        ("app:sound --seeds 0", "--seeds must be at least 1"),
        ("app:sound --seed -1", "seed must be at least 0"),
        ("app:sound --seed 1 --seeds 2", "only one"),
        ("app:sound --loss 5", "loss is a share from 0 to 1"),
        ("app:sound --duplicate x", "--duplicate"),
        ("app:sound --delay 5ms", "--delay takes seconds"),
        ("app:sound --delay 1", "timeout (2.0) is too short"),
        ("app:sound --mode tickets", "ticketed"),
        ("app:sound --mode autonomous", "--unsafe"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(explore, line, cause):
    write("raises.py", "\nraise OSError('two\\nlines')")
    write("needs.py", "import absent")
    write("exits.py", "raise SystemExit(0)")
    write("typo.py", "async def")
    status, out, err = explore(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
