from pathlib import Path

from tests.examples.running import EXAMPLES, run_example


def test_every_example_is_run_by_a_test():
    tests = "".join(test.read_text("utf-8") for test in Path(__file__).parent.glob("test_*.py"))
    assert [file.name for file in EXAMPLES.glob("*.py") if f'"{file.name}"' not in tests] == []


def test_quickstart():
    output = run_example("quickstart.py")
    assert (output.count("gave way in "), output.count("advice from ")) == (1, 1)


def test_travel_agency():
    output = run_example("travel_agency.py")
    for text in [
        "guest-1: booked LIS2 for 310, and a room in Lisbon",
        "guest-2: not booked, no rooms left in Venice",
        "deadlock broken: the call to agency/concierge.preferred_room gave way",
        "guest-1: kept a room in Lisbon; the hotel offered the standard upgrade",
        "guest-1: no tour suggested in time",
        "the hotel may not read the airline's passenger list",
        "seats held: {'guest-1': 'LIS2'}",
    ]:
        assert text in output
