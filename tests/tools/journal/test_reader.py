import json
from pathlib import Path

import msgspec
import pytest

from unknot.journal.reader import JournalError, read
from unknot.journal.records import MAX_LINE_BYTES, Dropped

VERSION_1 = Path(__file__).with_name("version-1.jsonl")
"""Written by the first release. It must open in every later one, so never write it again."""
LINES = VERSION_1.read_bytes().splitlines(keepends=True)


@pytest.fixture
def read_bytes(tmp_path):
    def write_and_read(*parts):
        (tmp_path / "run.jsonl").write_bytes(b"".join(parts))
        return list(read(tmp_path / "run.jsonl"))

    return write_and_read


def test_version_1_opens_whole():
    assert [json.loads(msgspec.json.encode(each)) for each in read(VERSION_1)] == [
        json.loads(line) for line in LINES
    ]


def test_a_last_line_cut_anywhere_loses_only_itself(read_bytes):
    whole = read_bytes(*LINES[:3])
    line = LINES[3].replace(b"alpha", "älpha".encode())
    for length in range(1, len(line) - 1):
        expected = [*whole, Dropped(time=whole[-1].time, count=1)]
        assert read_bytes(*LINES[:3], line[:length]) == expected


def test_the_run_after_a_crash_opens_too(read_bytes):
    assert read_bytes(*LINES[:3], LINES[3][:40], b"\n", *LINES)[4:] == read_bytes(*LINES)
    assert read_bytes(LINES[0][:20], b"\n", *LINES) == read_bytes(*LINES)


def test_a_file_that_an_editor_saved_is_the_same(read_bytes):
    saved = [line.replace(b"\n", b"\r\n\r\n") for line in LINES]
    assert read_bytes(b"\xef\xbb\xbf", *saved) == read_bytes(*LINES)


def test_a_kind_or_field_from_a_later_release_is_passed_over(read_bytes):
    later = LINES[0].replace(b"{", b'{"host":"x",'), b'{"kind":"actor.moved","time":1}\n'
    assert read_bytes(*later, *LINES[1:]) == read_bytes(*LINES)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([], "is empty"),
        (LINES[1:], "does not begin with journal.start"),
        ([b"time,kind\n1,2\n"], "line 1 is not a journal's record"),
        ([LINES[0].replace(b'"version":1', b'"version":2')], "version 1, not 2: upgrade"),
        ([LINES[0], LINES[1][:30], b"\n", LINES[2]], "line 2 is not a journal's record"),
        ([LINES[0], LINES[1].replace(b'"waits":[]', b'"waits":3')], r"line 2: .*\$\.waits"),
        ([LINES[0], b"[1]\n"], "line 2: Expected `object`"),
        ([LINES[0], b'{"a":' + b"[" * 100_000 + b"\n", LINES[1]], "line 2 is not"),
        ([LINES[0], b"x" * (MAX_LINE_BYTES + 1)], "line 2 is over the limit"),
    ],
)
def test_a_bad_file_gets_its_line_and_cause(read_bytes, parts, cause):
    with pytest.raises(JournalError, match=cause):
        read_bytes(*parts)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(JournalError, match=r"gone\.jsonl cannot be read: No such file"):
        list(read(tmp_path / "gone.jsonl"))
