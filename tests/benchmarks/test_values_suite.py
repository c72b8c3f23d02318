from benchmarks.sample_values import VALUES
from benchmarks.suites import values


def test_each_value_is_timed_at_a_border_and_through_pydantic():
    (table,) = values.run(quick=True)
    assert list(table.rows) == list(VALUES)
    assert all(cell.median > 0 for row in table.rows.values() for cell in row)
