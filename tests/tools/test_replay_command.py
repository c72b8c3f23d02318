import json

import pytest

from tests.support.traces import TRACES, needs_traces
from unknot.cli import main


@pytest.fixture
def replay(capsys):
    def run(*arguments):
        main(["replay", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert err == ""
        return json.loads(out)

    return run


@pytest.fixture
def trace(tmp_path):
    """A task each 10 s. One in four cannot meet its deadline."""
    path = tmp_path / "trace.csv"
    rows = [f"{10 * n},2,1,[/red]" if n % 4 == 3 else f"{10 * n},2,5,ann" for n in range(12)]
    path.write_text("\n".join(["time_s,duration_s,deadline_s,proposer", *reversed(rows)]))
    return path


def test_a_trace_keeps_its_own_durations_and_deadlines(replay, trace):
    report = replay(trace, "--slots", 1)
    assert (report["tasks"], report["seconds"], report["slots"]) == (12, 110, 1)
    assert report["load"] == pytest.approx(24 / 110)
    policies = report["policies"]
    assert policies["admission"]["proposers"]["ann"]["on_time"] == 9
    assert policies["admission"]["proposers"]["[/red]"]["on_time"] == 0
    assert policies["accept_all"]["total"]["missed"] == 3
    assert policies["clairvoyant"]["total"]["refused"] == 3


def test_a_load_changes_the_pace_of_recorded_durations(replay, trace):
    report = replay(trace, "--slots", 2, "--load", 0.5, "--error-budget", 0.05)
    assert (report["load"], report["seconds"]) == pytest.approx((0.5, 24))
    assert report["error_budget"] == 0.05


def test_the_table_shows_names_as_text(trace, capsys):
    main(["replay", str(trace)])
    out = capsys.readouterr().out
    assert "12 tasks over 110.0 s on 8 slots" in out
    assert "[/red]" in out


def test_every_option_for_files_reaches_the_reader(replay, tmp_path):
    path = tmp_path / "log.txt"
    path.write_text("a;b;c;d;e;f\n00m01;1.000;x;m;1;2.000\n01m01;2.000;y;m;1;1.000\n")
    roles = ["time", "duration", "proposer", "method", "size", "deadline"]
    options = [f"--{role}-column={name}" for role, name in zip(roles, "abcdef", strict=True)]
    options += ["--time-format", "%Mm%S", "--duration-unit", "ms", "--decimal", ","]
    report = replay(path, "--slots", 1, *options)
    assert (report["seconds"], report["load"]) == pytest.approx((60, 3 / 60))
    each = report["policies"]["accept_all"]["proposers"]
    assert (each["x"]["on_time"], each["y"]["missed"]) == (1, 1)

    path.write_text("time,a,b\n1,5,5\n3,5,5\n")
    report = replay(path, "--input-column=a", "--output-column=b", "--time-unit=min")
    assert (report["seconds"], report["load"]) == pytest.approx((120, 0.85))


def test_the_seed_decides_the_generated_workload(replay):
    first, again, other = (replay("--hours", 0.1, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first["policies"]["admission"]["proposers"]) == 4


def test_counters_are_taken_only_when_asked(replay):
    def countered(*flag):
        report = replay("--hours", 0.05, "--load", 3, *flag)
        return report["policies"]["admission"]["total"]["countered"]

    assert countered() == 0 < countered("--take-counters")


def test_progress_goes_to_a_terminal_on_stderr(trace, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    main(["replay", str(trace), "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["tasks"] == 12
    assert "Replaying" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--slots 0", "--slots must be from 1"),
        ("--slots 1.x", "1.x"),
        ("--load nan", "--load must be from"),
        ("--load=-1", "--load must be from"),
        ("--hours inf", "--hours must be from"),
        ("--error-budget 1", "--error-budget must be"),
        ("--seed x", "--seed"),
        ("--slots 10000", "the limit is 5,000,000"),
        ("--hours 0.001 --load 0.001", "no task arrives"),
        ("--time-column at", "name a file"),
        ("trace.csv --hours 1", "--hours is for the generated workload"),
        ("trace.csv --time-unit weeks", "weeks"),
        ("trace.csv --time-unit d", "the limit is 60"),
        ("trace.csv --time-format %Y%Y", "does not match --time-format"),
        ("trace.csv --size-column proposer", "trace.csv, line 2: '[/red]' in 'proposer'"),
        ("absent.csv", "cannot read absent.csv"),
        (".", "cannot read ."),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(arguments, cause, trace, capsys, monkeypatch):
    monkeypatch.chdir(trace.parent)
    with pytest.raises(SystemExit) as exit_:
        main(["replay", *arguments.split()])
    out, err = capsys.readouterr()
    assert (exit_.value.code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@needs_traces
def test_the_azure_traces_need_no_options(replay, tmp_path):
    names = ["AzureLLMInferenceTrace_code", "AzureLLMInferenceTrace_conv"]
    for name in names:  # their openings, for speed: the reader's tests take them whole
        lines = (TRACES / f"{name}.csv").read_bytes().splitlines(keepends=True)
        (tmp_path / f"{name}.csv").write_bytes(b"".join(lines[:301]))
    report = replay(*sorted(tmp_path.iterdir()))
    assert (report["tasks"], report["load"]) == (600, pytest.approx(0.85))
    assert list(report["policies"]["admission"]["proposers"]) == names
