"""Every example runs, from another directory, and prints what it should."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))

EXPECTED = {
    "quickstart": ["gave way in ", "advice from "],
    "travel_agency": [
        "guest-1: booked LIS2 for 310, and a room in Lisbon",
        "guest-2: not booked, no rooms left in Venice",
        "deadlock broken: the call to agency/concierge.preferred_room gave way",
        "guest-1: kept a room in Lisbon; the hotel offered the standard upgrade",
        "guest-1: no tour suggested in time",
        "the hotel may not read the airline's passenger list",
        "seats held: {'guest-1': 'LIS2'}",
    ],
}


def test_every_example_has_expected_output():
    assert {example.stem for example in EXAMPLES} == set(EXPECTED)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_example(example, tmp_path):
    done = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    for text in EXPECTED[example.stem]:
        assert text in done.stdout
