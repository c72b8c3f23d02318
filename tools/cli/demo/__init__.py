"""`unknot demo`. Each part is a module with a `Report`, a `run` and a `render`."""

import logging
from pathlib import Path

from msgspec import Struct
from rich.console import Group, RenderableType

import unknot
from unknot.cli.demo import admission, crash, interlock, knots
from unknot.cli.output import JsonFlag, progress, show
from unknot.cli.pages import HtmlOption, check_html, write_html
from unknot.replay.driver import Observer


class Report(Struct, frozen=True, kw_only=True):
    version: int = 1
    knots: knots.Report
    interlock: interlock.Report
    admission: admission.Report
    crash: crash.Report


def demo(*, json: JsonFlag = False, html: HtmlOption = None) -> None:
    """See deadlocks broken, the interlock and its cure, promises kept, and a crash survived."""
    if html is not None:
        check_html(html)
    with progress() as bar:
        bar.add_task("Running agents", total=None)
        report = run() if html is None else _run_and_record(html)
    show(report, render, json=json)


def _run_and_record(html: Path) -> Report:
    from unknot.dashboard.simulations import Recorder
    from unknot.dashboard.view import Recording

    failure, cure = Recorder(), Recorder(interval=0.1)
    report = run(failure, cure)
    runs = [
        failure.run("Without tickets", "aborts queue with the work; an operator ends it"),
        cure.run("With tickets", "aborts have a lane of their own, and an order"),
    ]
    write_html(html, Recording("The same six jobs and three deadlocks, in simulated time", runs))
    return report


def run(failure: Observer | None = None, cure: Observer | None = None) -> Report:
    log = logging.getLogger("unknot")
    level = log.level
    log.setLevel(logging.ERROR)  # the alarms are in the report
    try:
        return Report(
            knots=unknot.run(knots.run),
            interlock=interlock.run(failure, cure),
            admission=admission.run(),
            crash=crash.run(),
        )
    finally:
        log.setLevel(level)


def render(report: Report) -> RenderableType:
    return Group(
        knots.render(report.knots),
        "",
        interlock.render(report.interlock),
        "",
        admission.render(report.admission),
        "",
        crash.render(report.crash),
    )
