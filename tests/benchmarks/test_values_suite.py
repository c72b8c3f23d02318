from benchmarks.border_calls import PLAIN_VALUES, VALUES
from benchmarks.suites import values
from tests.releases import environment_of


def test_each_value_is_timed_on_this_code_and_on_the_last_release():
    environment_of("7639512")  # skips where that release is missing
    table, goal = values.run(quick=True)
    assert list(table.rows) == list(VALUES)
    assert goal.found in [row[-1].median for row in table.rows.values()]
    assert all(table.rows[name][-1].median <= goal.found for name in PLAIN_VALUES)
