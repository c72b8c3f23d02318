from tests.examples.running import run_example


def test_serve_mcp():
    tool, result, refusal = run_example("serve_mcp.py").splitlines()
    assert tool == "quote(city, nights): The price of a stay."
    assert result == "{'city': 'Lisbon', 'euros': 270}"
    assert refusal.startswith("InvalidCall: argument 'nights' of travel/hotels.quote was refused")


def test_serve_a2a():
    assert run_example("serve_a2a.py").splitlines() == [
        "the market of Lisbon",
        "the castle of Lisbon",
        "TASK_STATE_COMPLETED",
        "booked Lisbon for 2",
        "TASK_STATE_COMPLETED",
    ]


def test_foreign_supplier():
    lines = [line.strip() for line in run_example("foreign_supplier.py").splitlines()]
    assert lines[1] == "deadlock.broken: shop/buyer -> (outside)/supplier"
    assert lines[2].startswith("the supplier was told: DeadlockError")
    assert lines[4] == "the supplier was told: up to 500 euros"
    assert lines[6:-1] == [f"the buyer haggles, round {number}" for number in (1, 2, 3)]
    assert lines[-1].startswith("the supplier was told: HopLimitExceeded")
