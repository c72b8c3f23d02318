import math
from functools import partial

import pytest

from tests.support.traces import TRACES, needs_traces
from unknot.replay.layout import Layout
from unknot.replay.reader import read
from unknot.replay.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS
from unknot.replay.trace import MAX_NAMES, BadTrace

CLEAN = "time,duration,proposer\n0,1.5,ann\n2,0.25,bob\n"
JSON = (
    '{"time": 0, "duration": 1.5, "proposer": "ann"}\n'
    '{"proposer": "bob", "time": "2", "duration": 0.25}\n'
)
MOMENT = 1_710_421_509.25  # 2024-03-14 13:05:09.25 UTC


@pytest.fixture
def file(tmp_path):
    def write(content, name="trace.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(file):
    return lambda content, **layout: read([file(content)], Layout(**layout)).trace


@pytest.fixture
def in_seconds(load):
    return partial(load, time_unit="s", duration_unit="s")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Time, and how it was spent\n,,\n" + CLEAN,
        "\n" * 50 + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        f"```csv\n{CLEAN}# the end\n```\n",
        CLEAN.replace("ann\n", "ann\ntime,duration,proposer\n"),
        '"Arrival Time", "Duration (ms)", TENANT\n"0", "1500", " ann "\n2,250,bob\n',
        'note,time,duration,proposer\n"a,\nb",0,0:00:01.5,ann\n,2,250ms,bob\n',
        CLEAN.replace("1.5", "１．５"),
        JSON,
        f"// exported\n\n{JSON}\n",
    ],
)
def test_files_as_people_save_them_read_alike(load, content):
    trace = load(content, time_unit="s")
    assert (list(trace.arrival), list(trace.service)) == ([0, 2], [1.5, 0.25])
    assert (trace.proposers, list(trace.proposer)) == (["ann", "bob"], [0, 1])


def test_a_duration_may_be_written_in_parts(load):
    trace = load("time,duration\n0,1m2.5s\n1,1h0m3s\n2,1h 2min 3s\n3,12ms\n", time_unit="s")
    assert list(trace.service) == [62.5, 3603, 3723, 0.012]


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("2024-03-14 13:05:09.2500000", {}),
        ("2024-03-14T13:05:09.25Z", {}),
        ("2024-03-14T15:05:09.25+02:00", {}),
        ("2024-03-14 08:05:09.25 -0500", {}),
        ("2024-03-14 13:05:09.25 UTC", {}),
        ("2024/03/14 13:05:09.25", {}),
        ("3/14/2024 1:05:09.25 PM", {}),
        ("14/03/24 13:05:09.25", {}),
        ("14.03.2024 13:05:09,25", {}),
        ("Mar 14, 2024 at 1:05:09.25 pm", {}),
        ("Thu, 14 Mar 2024 13:05:09.25 GMT", {}),
        ("1710421509.25", {}),
        ("1710421509250", {}),
        ("1710421509250000000", {}),
        ("1710421509250", {"time_unit": "ms"}),
        ("14|03|2024 130509.2500000", {"time_format": "%d|%m|%Y %H%M%S.%f"}),
    ],
)
def test_spellings_of_a_time(load, text, layout):
    trace = load(f"time\tduration\n{text}\t1s\n", **layout)
    assert trace.arrival[0] == pytest.approx(MOMENT, abs=1e-5)


@pytest.mark.parametrize(
    ("cells", "separator", "layout", "seconds"),
    [
        (["1.234"], ",", {}, [1.234]),
        (["1,234", "0,5"], ";", {}, [1.234, 0.5]),
        (["1.234", "0.5"], ";", {}, [1.234, 0.5]),
        (["0.5", "1,234"], "\t", {}, [0.5, 1234]),
        (["1,234"], ";", {"decimal": ","}, [1.234]),
        (["1.234"], ";", {"decimal": ",", "duration_unit": "s"}, [1234]),
        (["1,234.5", "1 234", "1\xa0234", "1e-3"], "\t", {}, [1234.5, 1234, 1234, 0.001]),
        (["250", "2 min", "5µs"], ",", {"duration_unit": "ms"}, [0.25, 120, 5e-6]),
    ],
)
def test_spellings_of_a_duration(load, cells, separator, layout, seconds):
    content = f"time{separator}duration\n" + "".join(f"0{separator}{cell}\n" for cell in cells)
    assert list(load(content, **layout).service) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("tookMs", 0.002), ("Took (min)", 120), ("took_us", 2e-6), ("durationms", 0.002)],
)
def test_a_name_may_end_with_a_unit(load, name, seconds):
    assert load(f"time,{name}\n0,2\n", columns={"duration": name}).service[0] == seconds


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n0,5000,50\n",
        'time,input_tokens,output_tokens\n0,"5,000",50.000\n',
        "time;input_tokens;output_tokens\n0;5 000;50\n",
        '{"ts": 0, "usage": {"prompt_tokens": 5000, "completion_tokens": 50.0}}',
    ],
)
def test_tokens_give_a_cost_and_a_size(file, content):
    recording = read([file(content)], Layout())
    assert recording.in_tokens
    assert (recording.trace.service[0], recording.trace.size[0]) == (2.25, 5000)


def test_options_name_the_columns_and_beat_the_usual_names(in_seconds):
    columns = {"time": "AT", "duration": "time", "proposer": "who", "method": "", "size": "n"}
    trace = in_seconds("at,time,who,proposer,method,n\n7,3,ann,bob,plan,12\n", columns=columns)
    assert (trace.arrival[0], trace.service[0], trace.size[0]) == (7, 3, 12)
    assert (trace.proposers, trace.methods) == (["ann"], ["trace"])


def test_optional_fields_come_and_go(in_seconds):
    lines = ["", ', "due_ms": 500, "size": 3', ', "due_ms": null, "size": "N/A"', ', "dueMs": 250']
    content = "".join(f'{{"time": 0, "duration": 1{more}}}\n' for more in lines)
    trace = in_seconds(content, columns={"deadline": "due_ms"})
    assert list(trace.deadline) == pytest.approx([math.nan, 0.5, math.nan, 0.25], nan_ok=True)
    assert list(trace.size) == pytest.approx([math.nan, 3, math.nan, math.nan], nan_ok=True)


def test_letter_case_makes_no_new_proposer(in_seconds):
    trace = in_seconds("time,duration,proposer\n0,1,Ann\n1,1,ANN \n2,1,ａｎｎ\n3,1,\n")
    assert (trace.proposers, list(trace.proposer)) == (["Ann", "trace"], [0, 0, 0, 1])


def test_each_file_is_a_proposer_and_a_method(file):
    paths = [file("time,duration\n0,1s\n1s,1s\n", name) for name in ("a/x.csv", "b/x.csv", "y.csv")]
    recording = read(paths, Layout())
    assert recording.files == [range(2), range(2, 4), range(4, 6)]
    assert recording.trace.proposers == recording.trace.methods == [*map(str, paths[:2]), "y"]


HEADER = "title\n\ntime,duration,deadline,proposer\n0,1,,\n"
BAD_ROWS = [
    (HEADER + "1,soon", 5, "'soon' in 'duration' must be a number"),
    (HEADER + "1,-1", 5, "must be a number from 0"),
    (HEADER + "1,nan", 5, "must be a number from 0"),
    (HEADER + "1,inf", 5, "must be a number from 0"),
    (HEADER + "1,3 moons", 5, "unknown unit"),
    (HEADER + "1", 5, "'duration' is empty"),
    (HEADER + "Total,1", 5, "is not a time"),
    (HEADER + "1,1,0", 5, "the deadline is 0"),
    (HEADER + "1,1,1710421509", 5, "the deadline is over 60 days"),
    (HEADER + "1,1,,a,b", 5, "5 cells and the header has 4"),
    (HEADER + '1,1,,"a\n2,1,,b\n', 5, "check its quotes"),
    (HEADER + '1,1,,"a\nb"\n2,x', 7, "must be a number"),
    (HEADER + "1,1,,\x1b[31m", 5, "no control codes"),
    (HEADER + "01/02/2024 10:00,1", 5, "day or the month first"),
    (HEADER + "10:00:01,1", 5, "has no date"),
    (HEADER + "2024-02-30 10:00,1", 5, "is not a time"),
    (HEADER + "2024-01-01 10:00Z,1\n2024-01-01 10:01,1", 6, "every time a zone, or none"),
    (HEADER + "1," + "9" * 5000, 5, "over 200 characters"),
    (HEADER + "," * MAX_ROW_CHARACTERS + ",", 5, "over 1,000,000 characters"),
    (HEADER + '"\n",' * (MAX_ROW_CHARACTERS // 3), 5, "over 1,000,000 characters"),
    ((HEADER + "1,1,,a\n" * 3000 + "1,1,,Zoë").encode("cp1252"), 3005, "not UTF-8"),
    (CLEAN.encode("utf-16"), 1, "not UTF-8"),
    ("time,duration" + "," * MAX_COLUMNS, 1, "over 1,000 columns"),
    ("time,duration,time\n0,1,2", 1, "two columns are called 'time'"),
    ("time;duration\n0;7\n1;1,234\n2;8", 3, "may be 1234 or a fraction"),
    ("time;duration\n0;1.234", 2, "may be 1234 or a fraction"),
    ("time\tduration\n0\t1.234\n1\t0,5", 3, "another decimal mark"),
    ("time,input_tokens,output_tokens\n0,1.234,5", 2, "must be a whole number"),
    (HEADER + "".join(f"1,1,,p{n}\n" for n in range(MAX_NAMES)), 4 + MAX_NAMES, "256 proposers"),
    (JSON + '{"time": 3,', 3, "the file ends inside this object"),
    (JSON + '{"time": 3}', 3, "'duration' is empty"),
    (JSON + '{"time": 3, "duration": true}', 3, "must be a number"),
    (JSON + '{"a": ' + "[" * 200_000, 3, "nested too deeply"),
    (f"[\n{JSON}", 4, "before the ] of its array"),
]


@pytest.mark.parametrize(("content", "line", "cause"), BAD_ROWS, ids=[row[2] for row in BAD_ROWS])
def test_a_bad_row_is_reported_with_its_file_line_and_cause(load, content, line, cause):
    with pytest.raises(BadTrace, match=rf"trace\.csv, line {line}: .*{cause}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        ("", {}, "holds no tasks"),
        ("time,duration\n", {}, "holds no tasks"),
        ("when,took\n0,1\n", {}, "--time-column. Its columns are 'when', 'took'"),
        ("time,input_tokens\n0,1\n", {}, "no service time"),
        ("time,timestamp,duration\n0,1,2\n", {}, "choose with --time-column"),
        (CLEAN, {"size": "bytes"}, "no column 'bytes' for --size-column"),
        (JSON, {"size": "bytes"}, "no line has a field 'bytes'"),
        ("time,duration\n45365.541,1s\n45365.542,1s\n", {}, "--time-unit d"),
    ],
)
def test_a_bad_file_is_reported_with_its_fix(load, content, columns, cause):
    with pytest.raises(BadTrace, match=rf"trace\.csv.*{cause}"):
        load(content, columns=columns)


def test_files_must_be_distinct_and_of_one_kind(file):
    timed, tokens = file(CLEAN), file("time,input_tokens,output_tokens\n0,1,1\n", "tokens.csv")
    with pytest.raises(BadTrace, match="given twice"):
        read([timed, timed], Layout())
    with pytest.raises(BadTrace, match=r"tokens\.csv has tokens and .*trace\.csv has durations"):
        read([timed, tokens], Layout(time_unit="s"))


def test_rows_past_the_limit_are_refused(load, monkeypatch):
    monkeypatch.setattr("unknot.replay.trace.MAX_TASKS", 2)
    assert len(load(CLEAN, time_unit="s")) == 2
    with pytest.raises(BadTrace, match="line 4: a replay takes at most 2 tasks"):
        load(CLEAN + "3,1,ann\n")


@needs_traces
def test_the_azure_traces_need_no_options():
    recording = read(sorted(TRACES.glob("AzureLLMInferenceTrace_*.csv")), Layout())
    trace = recording.trace
    assert [len(rows) for rows in recording.files] == [8819, 19_366]
    assert trace.arrival[1] - trace.arrival[0] == pytest.approx(0.052, abs=1e-5)
    assert (trace.size[0], trace.service[0]) == (4808, pytest.approx(1.4116))


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("202403141305", MOMENT - 9.25),
        ("20240314130509", MOMENT - 0.25),
        ("20240314130509.25", MOMENT),
        ("20240314130509250", MOMENT),
    ],
)
def test_a_date_without_separators_is_not_taken_for_unix_time(load, text, moment):
    assert list(load(f"time,duration\n{text},1s\n").arrival) == [moment]


def test_digits_that_may_be_a_date_or_a_number_name_the_option(load):
    for rows in ("20240314,1", "2024031413,1", "20240314130509,1\n20240314130575,1"):
        with pytest.raises(BadTrace, match="--time-unit"):
            load(f"time,duration\n{rows}\n")
    assert list(load("time,duration\n20240314,1s\n", time_unit="s").arrival) == [20240314]


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("content", "names", "options"),
    [
        ("time,duration\n0.5,30\n1,45\n", "'duration'", "--duration-unit"),
        ("time,duration\n0.5,30.0\n1,45.0\n", "'duration'", "--duration-unit"),
        ("time,duration\n0.5,1.5s\n1,45\n", "'duration'", "--duration-unit"),
        ("time,durations\n0.5,30\n", "'durations'", "--duration-unit"),
        ('{"ts": 1710421509, "duration": 30}', "'duration'", "--duration-unit"),
        ("time,duration_ms,deadline\n0.5,30,900\n", "'deadline'", "--duration-unit"),
        ("timeStamp,elapsed,label,deadline\n0.5,30,a,9\n", "'deadline'", "--duration-unit"),
        ("time,duration\n0,0.5\n250,1\n", "'time'", "--time-unit"),
        ("time,duration\n500000000000,0.5\n", "'time'", "--time-unit"),
        ("time,input_tokens,output_tokens\n250,1,1\n", "'time'", "--time-unit"),
        ("start,end\n10,40\n", "'start' and 'end'", "--time-unit"),
        ("time,duration\n5,30\n", "'time' and 'duration'", "--duration-unit and --time-unit"),
    ],
)
def test_whole_numbers_with_no_unit_are_refused_until_it_is_given(
    load, content, names, options, skip
):
    with pytest.raises(BadTrace, match=f"in {names} have no unit.*ambiguous: give {options},"):
        load(content, skip_bad_rows=skip)
    units = {option[2:].replace("-", "_"): "ms" for option in options.split(" and ")}
    assert len(load(content, **units)) >= 1
