from benchmarks.sample_values import LISTS, VALUES
from benchmarks.suites import values


def test_each_value_is_timed_at_a_border_and_through_pydantic():
    table, goal = values.run(quick=True)
    assert list(table.rows) == list(VALUES)
    assert goal.found == max(table.rows[name][-1].median for name in LISTS)
