"""`unknot demo`. Each part is a module with a `Report`, a `run` and a `render`."""

import logging

from msgspec import Struct
from rich.console import Group, RenderableType

import unknot
from unknot.cli.demo import admission, interlock, knots
from unknot.cli.output import JsonFlag, progress, show


class Report(Struct, frozen=True, kw_only=True):
    version: int = 1
    knots: knots.Report
    interlock: interlock.Report
    admission: admission.Report


def demo(*, json: JsonFlag = False) -> None:
    """See deadlocks broken, the interlock and its cure, and promises kept in a burst."""
    with progress() as bar:
        bar.add_task("Running agents", total=None)
        report = run()
    show(report, render, json=json)


def run() -> Report:
    log = logging.getLogger("unknot")
    level = log.level
    log.setLevel(logging.ERROR)  # the alarms are in the report
    try:
        return Report(
            knots=unknot.run(knots.run), interlock=interlock.run(), admission=admission.run()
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
    )
