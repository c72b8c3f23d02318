"""Logs as their tools save them give the figures of a clean file."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from unknot.cli import main
from unknot.replay.layout import Layout
from unknot.replay.objects import MAX_OBJECT_CHARACTERS
from unknot.replay.reader import read
from unknot.replay.trace import BadTrace

START = datetime(2025, 6, 1, 9, 30, tzinfo=UTC)
TASKS = [
    (START + timedelta(milliseconds=431 * n), "plan" if n % 3 else "draft", 211 + 173 * (n % 7))
    for n in range(10)
]
"""A start, a method and milliseconds."""


def iso(moment, after_ms=0):
    return (moment + timedelta(milliseconds=after_ms)).isoformat()


def epoch_ms(moment):
    return round(moment.timestamp() * 1000)


def table(header, row, separator=","):
    rows = [header.split(), *(map(str, row(*task)) for task in TASKS)]
    return "".join(separator.join(cells) + "\n" for cells in rows)


def objects(make):
    return [make(*task) for task in TASKS]


def lines(records, **style):
    return "".join(json.dumps(record, **style) + "\n" for record in records)


def k6_points(at, name, ms):
    data = {"time": iso(at), "tags": {"name": name}}
    for metric, value in [("http_reqs", 1), ("http_req_duration", ms), ("http_req_waiting", 9)]:
        yield {"metric": metric, "type": "Point", "data": {**data, "value": value}}


CLEAN = table("timestamp method duration", lambda at, name, ms: (iso(at), name, ms / 1000))
PLAIN = objects(lambda at, name, ms: {"time": iso(at), "method": name, "duration": ms / 1000})
SPANS = objects(lambda at, name, ms: {"name": name, "start_time": iso(at), "end_time": iso(at, ms)})
DEEP = objects(
    lambda at, name, ms: {
        "http": {"method": "POST"},
        "run": {"timing": {"started_at": iso(at), "duration_ms": ms}, "call": {"skill": name}},
    }
)
OTLP = objects(
    lambda at, name, ms: {
        "name": name,
        "startTimeUnixNano": str(epoch_ms(at) * 10**6),
        "endTimeUnixNano": str((epoch_ms(at) + ms) * 10**6),
        "attributes": [{"key": "a", "value": {"intValue": 1}}],
    }
)
RESOURCE = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}] * 20}
JAEGER = objects(
    lambda at, name, ms: {
        "spanID": "1",
        "operationName": name,
        "startTime": epoch_ms(at) * 1000,
        "duration": ms * 1000,
        "logs": [{"timestamp": 1}],
    }
)
TOKENS = {"attributes": {"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 7}}
K6_METRIC = {"type": "Metric", "data": {"type": "trend"}, "metric": "http_req_duration"}
MIXED = [{"level": "INFO", "text": "up"}, *({**each, "log": {"kind": "Request"}} for each in PLAIN)]

LOGS = {
    "array": (json.dumps(PLAIN, indent=2), ""),
    "array on one line": (json.dumps(PLAIN), ""),
    "array longer than a row": (json.dumps([{**it, "pad": "x" * 400_000} for it in PLAIN]), ""),
    "array in an answer": (json.dumps({"page": 1, "result": {"data": PLAIN}}, indent=1), ""),
    "indented objects": (lines(PLAIN, indent=4), ""),
    "objects end to end": ("".join(map(json.dumps, PLAIN)), ""),
    "spans": (lines(SPANS, indent=4), ""),
    "spans with tokens": (lines({**it, **TOKENS, "context": {"span_id": 1}} for it in SPANS), ""),
    "some spans with tokens": (lines([*SPANS[:5], *(it | TOKENS for it in SPANS[5:])]), ""),
    "OTLP": (
        json.dumps({"resourceSpans": [{"resource": RESOURCE, "scopeSpans": [{"spans": OTLP}]}]}),
        "",
    ),
    "Jaeger": (json.dumps({"data": [{"spans": JAEGER, "processes": {"p1": RESOURCE}}]}), ""),
    "a long answer": (json.dumps({"data": [{**it, "pad": "x" * 500_000} for it in PLAIN]}), ""),
    "an answer with a time": (json.dumps({"time": 1, "model": "m", "results": PLAIN}), ""),
    "arrays in an array": (json.dumps([PLAIN[:4], PLAIN[4:]]), ""),
    "nginx's times, ISO durations": (
        table(
            "time method duration",
            lambda at, name, ms: (f"{at:%d/%b/%Y:%H:%M:%S.%f %z}", name, f"PT{ms / 1000}S"),
        ),
        "",
    ),
    "pandas": (
        table("time method duration", lambda t, n, ms: (t, n, f"0 days 00:00:0{ms / 1000}")),
        "",
    ),
    "deep fields": (lines(DEEP), "--method-column skill"),
    "a whole path": (lines(DEEP), "--method-column run.call.skill"),
    "start and end": (table("Start End Method", lambda t, n, ms: (iso(t), iso(t, ms), n), ";"), ""),
    "a named end": (
        table("time done method duration", lambda at, name, ms: (iso(at), iso(at, ms), name, 99)),
        "--end-column done",
    ),
    "JMeter": (table("timeStamp elapsed label", lambda t, n, ms: (epoch_ms(t), ms, n)), ""),
    "JMeter, with its column named": (
        table("timeStamp elapsed label Latency", lambda t, n, ms: (epoch_ms(t), 1, n, ms), "\t"),
        "--duration-column Latency",
    ),
    "k6": (lines([K6_METRIC, *(each for task in TASKS for each in k6_points(*task))]), ""),
    "k6 as CSV": (
        table(
            "metric_name timestamp metric_value name",
            lambda at, name, ms: ("http_req_duration", epoch_ms(at), ms, name),
        )
        + "vus,1,1,\n",
        "",
    ),
    "Envoy": (
        lines(
            {"start_time": iso(at), "method": name, "response_flags": "-", "duration": ms}
            for at, name, ms in TASKS
        ),
        "",
    ),
    "Traefik": (
        lines(
            {"StartUTC": iso(at), "Duration": ms * 10**6, "time": iso(at, ms)[:19] + "Z"}
            | {"DownstreamStatus": 200, "RouterName": name}
            for at, name, ms in TASKS
        ),
        "--method-column RouterName",
    ),
    "whole milliseconds": (
        table("time method duration", lambda t, n, ms: (epoch_ms(t), n, ms)),
        "--duration-unit ms",
    ),
    "other lines": (lines(MIXED), "--where kind=request"),
    "either value": (CLEAN + "2025-06-01,ping,\n", "--where method=plan --where METHOD=draft"),
}

BROKEN = {
    "gaps and a total": (CLEAN + f"{iso(START)},plan,\nTotal,,7.3\n1,2,3,4\n", 3),
    "other lines": (lines(MIXED), 1),
    "text among objects": (lines(PLAIN[:4]) + "Traceback: boom\n" + lines(PLAIN[4:]), 1),
    "text first": ("2025-06-01 starting\n[INFO] ready\n" + lines(PLAIN), 2),
    "a torn start": ('ion": 3}\n' + lines(PLAIN), 1),
    "a torn quote": (CLEAN + '2025-06-01,"pl', 1),
    "a torn line": (lines(PLAIN[:4]) + '{"time": "20\n' + lines(PLAIN[4:]), 1),
    "a torn object": (lines(SPANS[:4], indent=2) + '{\n  "a": {\n' + lines(SPANS[4:], indent=2), 1),
    "a torn end": (lines(PLAIN, indent=2) + '{\n  "time": ', 1),
}


@pytest.fixture
def replay(tmp_path, capsys):
    def run(content, options=""):
        (path := tmp_path / "log").write_text(content)
        main(["replay", str(path), "--slots", "2", "--json", *options.split()])
        out, err = capsys.readouterr()
        return json.loads(out), err

    return run


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_the_figures_of_the_clean_file(replay, name):
    assert replay(*LOGS[name]) == (replay(CLEAN)[0], "")


@pytest.mark.parametrize("name", BROKEN)
def test_bad_rows_stop_a_replay_or_are_skipped_and_counted(replay, capsys, name):
    content, bad_rows = BROKEN[name]
    with pytest.raises(SystemExit):
        replay(content)
    assert "--skip-bad-rows" in capsys.readouterr().err
    report, warning = replay(content, "--skip-bad-rows")
    assert report == replay(CLEAN)[0] | {"skipped_rows": bad_rows}
    assert f"skipped {bad_rows} bad row" in warning


@pytest.mark.parametrize("more", ["", "--load 0.8"])
@pytest.mark.parametrize(
    ("row", "fix"),
    [
        (lambda at, name, ms: (iso(at), ms + 0.5), "--duration-unit"),
        (lambda at, name, ms: (epoch_ms(at) - epoch_ms(START) + 0.5, ms / 1000), "--time-unit"),
    ],
)
def test_an_absurd_load_gets_a_warning_that_names_the_option(replay, row, fix, more):
    content = table("time duration", row)
    assert fix in replay(content, more)[1]
    assert replay(content, f"{more} {fix} ms")[1] == ""


@pytest.mark.parametrize(
    ("content", "layout", "cause"),
    [
        ('{\n "time": 1\n "duration": 2\n}', {}, r"line 1: .*',' delimiter at line 3, column 2"),
        ("[\n1]", {}, "line 2: it is not a JSON object"),
        ("[]", {}, "holds no tasks"),
        ('web-1 | {"time": 1, "duration": 2}', {}, "not a JSON object, but starts 'web-1"),
        ('<?xml version="1.0"?>\n<testResults/>', {}, "neither JSON nor CSV"),
        ("1773493500157,473,search\n1773493500626,931,book\n", {}, "it has no header"),
        ("2025-06-01T09:30:00Z;0,5;plan\n", {}, "it has no header"),
        ("1,1,a\n2,1,a\n", {"skip_bad_rows": True}, "it has no header"),
        ("USER\tChat\tSTART\t1773493500000\nREQUEST\t\ta\t1\t2\tOK\n", {}, "it has no header"),
        ('time,duration\n1,"2\n2,2\n3,2\n', {"skip_bad_rows": True}, "check its quotes$"),
        ("start,end\n5,4\n", {}, "'end' is before 'start'"),
        ("timestamp,start,end\n9,1,2\n", {}, "choose with --time-column"),
        ('{"a": {"time": 1}, "b": {"time": 2}, "duration": 1}', {}, "choose with --time-column"),
        (CLEAN, {"where": {"status": ["200"]}}, "no row has a field 'status'"),
        (CLEAN, {"where": {"method": ["book"]}}, "values such as 'draft', 'plan'"),
        ("time,duration\n1,x\n", {"skip_bad_rows": True}, "No row is left"),
        ("time,duration\n01/02/2024 10:00,1\n", {"skip_bad_rows": True}, "--time-format.*S'$"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_message_names_the_real_cause(tmp_path, content, layout, cause):
    (path := tmp_path / "log").write_text(content)
    with pytest.raises(BadTrace, match=cause):
        read([path], Layout(**layout))


def test_an_object_has_a_limit(tmp_path):
    (path := tmp_path / "log").write_text('{"a": "' + "x" * (MAX_OBJECT_CHARACTERS + 1))
    with pytest.raises(BadTrace, match="over 32,000,000 characters"):
        read([path], Layout(skip_bad_rows=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--where plan", "FIELD=VALUE"), ("--end-column a --duration-column b", "give only one")],
)
def test_options_that_make_no_sense_are_named(replay, capsys, options, cause):
    with pytest.raises(SystemExit):
        replay(CLEAN, options)
    assert cause in capsys.readouterr().err
