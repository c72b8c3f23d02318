from benchmarks.harness import Table
from benchmarks.suites import runs


def test_runs_are_timed_resumed_and_woken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = {each.key: each for each in runs.run(quick=True) if isinstance(each, Table)}
    assert "unknot" in tables["runs-sqlite"].rows
    assert "20 steps × 2 steps" in tables["runs-resume"].rows
    assert list(tables["runs-waiting"].rows) == ["10 runs"]
    assert list(tmp_path.iterdir()) == []
