import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from rich.table import Table

from unknot.cli import main
from unknot.cli.demo import admission, crash, interlock
from unknot.cli.output import show


def test_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out == f"unknot {version('unknot')}\n"


def test_json_into_a_closed_pipe_ends_without_a_traceback(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(SystemExit, match="1"):
            show(interlock.Reading(1, 0, 6), str, json=True)


def test_no_command_shows_help(capsys):
    main([])
    assert "demo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dmeo"], "dmeo"),
        (["demo", "--jsno"], "--jsno"),
        (["demo", "extra"], "extra"),
        (["demo", "--json=maybe"], "maybe"),
        (["[/bold]"], "[/bold]"),
        (["two\nlines"], "two"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(arguments, cause, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    out, err = capsys.readouterr()
    assert (exit_.value.code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_text_in_a_report_is_not_markup(capsys):
    def render(name):
        table = Table.grid()
        table.add_row(name)
        return table

    show("[/red]:smile:", render, json=False)
    assert capsys.readouterr().out == "[/red]:smile:\n"


def test_the_demo_breaks_each_knot_with_one_victim_and_finishes_the_work(capsys):
    main(["demo", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["version"] == 2
    ring, pool, pair = scenes = report["knots"]["scenes"]
    assert [sorted(sorted(set(knot["cycle"])) for knot in scene["knots"]) for scene in scenes] == [
        [["alpha/planner", "beta/analyst", "gamma/critic"]],
        [["alpha/coder", "gamma/tester"]],
        [["alpha/buyer", "beta/seller"], ["beta/writer", "gamma/editor"]],
    ]
    assert pool["knots"][0]["victim"] == "gamma/tester.advise"  # the urgent job is spared
    assert pair["knots"][0]["ticket"] != pair["knots"][1]["ticket"]
    assert len(ring["finished"]) == 3
    for scene in scenes:
        assert scene["waits_left"] == 0
        assert sum(done["attempts"] - 1 for done in scene["finished"]) == len(scene["knots"])
        for done in scene["finished"]:
            assert done["result"] == f"advised by {done['job']['adviser']}"
        for knot in scene["knots"]:
            assert knot["victim"].removesuffix(".advise") in knot["cycle"]
            assert knot["seconds_to_break"] > 0

    failure, cure = report["interlock"]["failure"], report["interlock"]["cure"]
    assert sorted(failure["interlocked"]) == ["alpha", "beta", "gamma"]
    assert failure["readings"] == [
        {"minute": minute, "turns_completed": 0, "recoveries_in_progress": 6}
        for minute in range(1, 42)
    ]
    assert failure["stalled_at"] < 10 < 41 * 60 < failure["finished_at"]
    assert (cure["interlocked"], cure["stalled_at"], cure["drains"]) == ([], None, 0)
    assert (cure["deadlocks_broken"], cure["jobs"]) == (3, 6)
    assert cure["finished_at"] < 10


def test_an_observer_of_the_interlock_scenario_misses_nothing():
    events, actors = [], []

    def observer(federation):
        actors.append(federation.snapshot().counters.actors)
        federation.subscribe(events.append)

    assert interlock.play("ticketed", observer) == interlock.play("ticketed")
    assert (actors, [event.kind for event in events].count("deadlock.broken")) == ([0], 3)


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "unknot"], [Path(sys.executable).with_name("unknot")]],
    ids=["module", "script"],
)
def test_the_demo_runs_beside_a_users_own_actors_module(command, tmp_path):
    (tmp_path / "actors.py").write_text("raise SystemExit('imported the wrong actors')")
    done = subprocess.run([*command, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for label in ["cycle", "ticket", "victim", "broken in", "finished", "alarm", "interlock"]:
        assert f"  {label}  " in done.stdout
    assert "4 deadlocks broken, 10 jobs finished, 0 waits left." in done.stdout


def test_the_demo_s_executor_keeps_the_promises_that_a_trailing_rule_breaks():
    rule, certified = (policy.total for policy in admission.run().policies)
    assert rule.missed >= 20 * certified.missed
    assert certified.on_time > rule.on_time
    assert certified.countered > 0


def test_the_demo_s_run_resumes_and_repeats_only_the_step_that_the_crash_cut_off():
    report = crash.run()
    assert [len(each.began) for each in report.steps] == [1, 1, 1, 2]
    assert report.steps[-1].began[0] < crash.CRASH_AT < crash.DOWN_FOR < report.steps[-1].began[1]
    assert report.settled == ["A17"]
