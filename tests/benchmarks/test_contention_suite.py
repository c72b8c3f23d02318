from benchmarks.harness import Table
from benchmarks.suites import contention


def test_contention_compares_four_clients():
    findings = list(contention.run(quick=True))
    tables = {each.key: each.rows for each in findings if isinstance(each, Table)}
    victims = {label: row[-1] for label, row in tables["contention"].items()}
    assert len(victims) == 4 * 4
    assert victims["6 jobs, one at a time"] == 0 < victims["6 jobs, retrying"]
    assert len(tables["contention-growth"]) == len(contention.GROWING)
