import re

from tests.examples.running import EXAMPLES, run_example


def test_three_domains_interlock_for_41_minutes_and_only_when_autonomous():
    output = run_example("interlock_three_domains.py")
    assert "alpha -> beta -> gamma -> alpha" in output
    readings = re.findall(r"minute +(\d+): (\d+) turns completed, (\d+) recoveries", output)
    assert readings == [(minute, "0", "6") for minute in ["1", "11", "21", "31", "41"]]
    rows = {
        mode: list(map(float, row)) for mode, *row, _ in map(str.split, output.splitlines()[-4:])
    }
    interlocked, escalated, stalled, drains, seconds = rows["autonomous"]
    assert (interlocked, escalated, stalled, drains) == (3, 0, 3, 1)
    assert 41 * 60 < seconds < 42 * 60
    interlocked, escalated, _, drains, _ = rows["detect"]
    assert interlocked == 0 < min(escalated, drains)
    for mode in ["coordinated", "ticketed"]:
        assert rows[mode][:4] == [0, 0, 0, 0]
        assert rows[mode][4] < 10


def test_two_domains_interlock_at_times_and_never_with_tickets():
    rows = run_example("interlock_two_domains.py").splitlines()[2:]
    page = (EXAMPLES.parent / "docs/recovery.md").read_text("utf-8")
    for row in rows:
        both, rate, with_tickets = map(int, re.findall(r"(\d+)%", row))
        assert rate > with_tickets == 0
        assert row.endswith("*") == (30 <= rate <= 60)
        assert f"| {both}% | {rate}% | 0% |" in page
    assert any(row.endswith("*") for row in rows)


def test_nothing_is_aborted_until_the_coordinator_returns():
    output = run_example("interlock_coordinator_lost.py")
    away, back = output.split("the coordinator returns; 0 calls were aborted")
    for domain in ["alpha", "beta", "gamma"]:
        assert f"{domain} escalates" in away
        assert f"{domain} raises the alarm" in away
    assert (away.count(" aborts "), back.count(" aborts ")) == (0, 3)
    assert "all 6 jobs are done" in back
