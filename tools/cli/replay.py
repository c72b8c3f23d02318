"""`unknot replay`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter
from msgspec.structs import replace

from unknot.cli.output import BadInput, Flag, JsonFlag, console, progress, show
from unknot.cli.pages import HtmlOption, check_html, write_html
from unknot.journal.phrases import counted
from unknot.replay import workloads
from unknot.replay.driver import DEFAULT_ERROR_BUDGET
from unknot.replay.layout import Layout
from unknot.replay.reader import read
from unknot.replay.report import compare, render
from unknot.replay.trace import MAX_SECONDS, MAX_TASKS, BadTrace, RecordedTrace, Trace
from unknot.replay.values import Mark, Unit

_MAX_SLOTS = 10_000
_LOADS = (0.001, 100.0)
_LIKELY_LOADS = (0.002, 5.0)
"""A recorded load outside these is more often a wrong unit than real."""
_DEFAULT_HOURS = 24.0

_FILES = Parameter(group=Group("How to read the files"))
_Column = Annotated[str | None, _FILES]


def replay(
    *traces: Annotated[Path, Parameter(negative=())],
    slots: int = 8,
    load: float | None = None,
    seed: int = 0,
    hours: float | None = None,
    take_counters: Flag = False,
    error_budget: float = DEFAULT_ERROR_BUDGET,
    json: JsonFlag = False,
    html: HtmlOption = None,
    time_column: _Column = None,
    duration_column: _Column = None,
    end_column: _Column = None,
    input_column: _Column = None,
    output_column: _Column = None,
    proposer_column: _Column = None,
    method_column: _Column = None,
    size_column: _Column = None,
    deadline_column: _Column = None,
    time_format: Annotated[str | None, _FILES] = None,
    time_unit: Annotated[Unit | None, _FILES] = None,
    duration_unit: Annotated[Unit | None, _FILES] = None,
    decimal: Annotated[Mark | None, _FILES] = None,
    where: Annotated[list[str] | None, _FILES, Parameter(negative=())] = None,
    skip_bad_rows: Annotated[bool, _FILES, Parameter(negative=())] = False,
) -> None:
    """Show what an executor would do with your traffic, beside simpler policies.

    Args:
        traces: CSV or JSON files, a task a row. With none, a bursty workload is generated.
        slots: How many tasks the executor runs at once.
        load: Work offered, as a share of capacity. Without it, recorded durations keep their
            own load, and anything else gets 0.85.
        seed: For the generated workload, and for deadlines that a trace leaves out.
        hours: Length of the generated workload. 24 unless given.
        take_counters: Refused proposers take a relaxed deadline when one is offered.
        error_budget: The share of accepted tasks that may miss.
        time_column: When a task arrives.
        duration_column: How long it runs, without any wait in a queue.
        end_column: When it ends, in place of a duration.
        input_column: Its input tokens, in place of a duration.
        output_column: Its output tokens, in place of a duration.
        proposer_column: Who sends it. The file's name, if there is no such column.
        method_column: What it calls. The file's name, if there is no such column.
        size_column: A hint of its size, known on arrival.
        deadline_column: The time allowed from its arrival.
        time_format: A strptime format for arrival times.
        time_unit: Of arrival times that are numbers.
        duration_unit: Of durations and deadlines, where the column's name gives none.
        decimal: The decimal mark, where numbers read two ways.
        where: FIELD=VALUE. Only rows that have it are tasks. May be given several times.
        skip_bad_rows: Leave out rows that cannot be read, and say how many there were.
    """
    _check("--slots", slots, 1, _MAX_SLOTS)
    _check("--load", load, *_LOADS)
    _check("--hours", hours, 0.001, MAX_SECONDS / 3600)
    if not 0 < error_budget < 1:
        raise BadInput(f"--error-budget must be above 0 and below 1, not {error_budget:g}")
    columns = _given(
        time=time_column,
        duration=duration_column,
        end=end_column,
        input=input_column,
        output=output_column,
        proposer=proposer_column,
        method=method_column,
        size=size_column,
        deadline=deadline_column,
    )
    if duration_column and end_column:
        raise BadInput("--end-column takes the place of --duration-column: give only one")
    layout = Layout(
        columns, time_unit, time_format, duration_unit, decimal, _conditions(where), skip_bad_rows
    )
    if traces and hours is not None:
        raise BadInput("--hours is for the generated workload: drop it, or drop the files")
    if not traces and layout != Layout():
        raise BadInput("the options for columns, units and formats need a trace: name a file")
    if html is not None:
        check_html(html, traces)
    try:
        if traces:
            trace, skipped = _recorded(traces, layout, slots, load, seed)
        else:
            trace, skipped = _bursts(slots, load, seed, hours), 0
        recorder = None
        if html is not None:
            from unknot.dashboard.simulations import ReplayRecorder

            recorder = ReplayRecorder(trace, slots)
        with progress() as bar:
            job = bar.add_task("Replaying", total=len(trace))
            report = compare(
                trace,
                slots,
                take_counters=take_counters,
                error_budget=error_budget,
                observer=recorder,
                advance=lambda tasks: bar.advance(job, tasks),
            )
    except BadTrace as error:
        raise BadInput(str(error)) from None
    show(replace(report, skipped_rows=skipped), render, json=json)
    if html is not None and recorder is not None:
        write_html(html, recorder.recording(report))


def _check(option: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise BadInput(f"{option} must be from {least:g} to {most:g}, not {value}")


def _given(**columns: str | None) -> dict[str, str]:
    return {role: name for role, name in columns.items() if name is not None}


def _conditions(where: list[str] | None) -> dict[str, list[str]]:
    conditions: dict[str, list[str]] = {}
    for condition in where or ():
        field, equals, value = condition.partition("=")
        if not (equals and field.strip()):
            raise BadInput(f"--where takes FIELD=VALUE, such as status=200, not {condition!r}")
        conditions.setdefault(field.strip(), []).append(value)
    return conditions


def _recorded(
    paths: tuple[Path, ...], layout: Layout, slots: int, load: float | None, seed: int
) -> tuple[Trace, int]:
    """The trace, and how many bad rows were skipped."""
    with progress() as bar:
        bar.add_task("Reading", total=None)
        recording = read(paths, layout)
        warnings = list(_warnings(recording, slots))
        trace = workloads.from_recording(recording, slots, load, seed)
    for warning in warnings:
        console(stderr=True).print(f"unknot: warning: {warning}", soft_wrap=True)
    return trace, recording.skipped.count


def _warnings(recording: RecordedTrace, slots: int) -> Iterator[str]:
    if count := recording.skipped.count:
        yield f"skipped {counted(count, 'bad row')}. The first was {recording.skipped.first}"
    load, trace = recording.load(slots), recording.trace
    if load and not _LIKELY_LOADS[0] <= load <= _LIKELY_LOADS[1]:
        mean = sum(trace.service) / len(trace)
        yield (
            f"the recorded load is {load:.4g} times what {slots} slots can do: a task takes "
            f"{mean:.3g} s on average, and one arrives every {mean / (load * slots):.3g} s. If "
            "that is wrong, give --duration-unit or --time-unit, such as ms. Otherwise set --slots"
        )


def _bursts(slots: int, load: float | None, seed: int, hours: float | None) -> Trace:
    load, seconds = load or workloads.DEFAULT_LOAD, (hours or _DEFAULT_HOURS) * 3600
    if (tasks := load * slots * seconds / workloads.MEAN_SERVICE) > MAX_TASKS:
        raise BadInput(
            f"that makes about {tasks:,.0f} tasks, and the limit is {MAX_TASKS:,}: "
            "lower --hours, --slots or --load"
        )
    with progress() as bar:
        bar.add_task("Generating", total=None)
        return workloads.bursts(slots, load, seed, seconds)
