from benchmarks.harness import Table
from benchmarks.suites import conversation


def test_a_turn_is_timed_at_each_length_of_history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    findings = list(conversation.run(quick=True))
    tables = [each for each in findings if isinstance(each, Table)]
    assert tables[0].key == "conversation-sqlite"
    assert all({"2", "8", "8, woken", "4, all read"} <= each.rows.keys() for each in tables)
    assert all(each.rows["8 × 2"][0].median > 0 for each in tables)
    assert list(tmp_path.iterdir()) == []
