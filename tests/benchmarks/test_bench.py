"""The runner, on a copy of benchmarks/ that holds only the contenders that need no install."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(SOURCE, tmp_path / "benchmarks")
    for adapter in (tmp_path / "benchmarks/peers").glob("*.py"):
        if adapter.stem not in ("__init__", "naive", "unknot"):
            adapter.unlink()
    return tmp_path / "benchmarks"


def bench(copy, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--quick", *arguments]
    return subprocess.run(command, cwd=copy.parent, capture_output=True, text=True)


def add_peer(copy, name, old="", new=""):
    """The naive actor under another name, with one edit."""
    source = (copy / "peers/naive.py").read_text()
    assert old in source
    source = source.replace("NAIVE,\n", f"{name!r},\n").replace(old, new)
    (copy / f"peers/{name}.py").write_text(source)


def test_json_holds_figures_and_versions(copy):
    add_peer(copy, "noisy", "CONTENDERS =", "print('hello')\nCONTENDERS =")
    done = bench(copy, "calls", "cycles", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {"unknot", "uvloop"} <= report["machine"]["versions"].keys()

    calls = report["suites"]["calls"]
    rates = calls["tables"][0]["rows"]
    assert rates.keys() == {"unknot", "unknot, between domains", "naive actor", "noisy"}
    assert all(cell["median"] > 0 for row in rates.values() for cell in row)
    ratios = calls["tables"][1]["rows"]
    assert ratios["noisy"][0]["median"] == pytest.approx(
        rates["unknot"][0]["median"] / rates["noisy"][0]["median"]
    )

    outcomes = report["suites"]["cycles"]["tables"][0]["rows"]
    assert outcomes["unknot"] == ["DeadlockError"] * 4
    assert outcomes["naive actor"] == ["hangs"] * 4


def test_a_missing_peer_is_skipped(copy):
    add_peer(copy, "absent", "import asyncio", "import absent_framework")
    done = bench(copy, "calls")
    assert done.returncode == 0, done.stderr
    assert "skipped absent: absent_framework is not installed" in done.stdout
    assert "naive actor" in done.stdout


@pytest.mark.parametrize(
    ("suite", "old", "new", "complaint"),
    [
        ("calls", "+= amount", "+= 2 * amount", "right replies from faulty: expected 200, found 0"),
        ("calls", "range(count)", "range(count - 1)", "by faulty: expected 200, found 199"),
        ("cycles", "others[name]", "others[None]", "expected 'completes', found 'KeyError'"),
    ],
)
def test_a_wrong_result_fails_the_run(copy, suite, old, new, complaint):
    add_peer(copy, "faulty", old, new)
    done = bench(copy, suite, "--json")
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr


def test_an_unknown_suite_is_refused_in_one_line(copy):
    done = bench(copy, "cals")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "'cals'" in line
    assert "calls" in line
