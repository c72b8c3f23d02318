import re

from tests.examples.running import run_example


def test_the_rule_misses_at_the_tail_and_certified_admission_does_not():
    output = run_example("sla_burst.py")
    minutes = re.findall(r"^ +(\d+)[* ] +\d+ +(\d+) s +(\d+) +\d+ +(\d+) +\d+$", output, re.M)
    assert [minute for minute, _, missed, _ in minutes if missed != "0"] == ["13", "14"]
    assert max(int(p99) for _, p99, _, _ in minutes) < 30, "the envelope must look right"
    assert {certified for *_, certified in minutes} == {"0"}

    rows = re.findall(r"^(\S.{27}) *(\d+) +(\d+) +(\d+) +\d+$", output, re.M)
    missed, refused, longer = ({row[0].strip(): int(row[n]) for row in rows} for n in (1, 2, 3))
    assert missed["60 s rule"] >= 20
    assert missed["certified"] == missed["certified, taking counters"] == 0
    assert refused["certified, taking counters"] < refused["certified"]
    assert 0 < longer["certified, taking counters"] < longer["certified, padded 2x"] / 5
