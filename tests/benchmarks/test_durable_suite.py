from benchmarks.harness import Table
from benchmarks.suites import durable


def test_durable_turns_are_counted_beside_a_bare_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    findings = list(durable.run(quick=True))
    rates, carts, scale = [each for each in findings if isinstance(each, Table)]
    assert {"unknot", "a bare synced commit"} <= rates.rows.keys()
    assert "unknot" in carts.rows
    assert list(scale.rows) == ["10 of each", "100 of each"]
    assert list(tmp_path.iterdir()) == []
