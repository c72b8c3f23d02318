"""`unknot demo`. Each part is a module with a `run`, and a `render` for what that returns."""

import logging
from pathlib import Path

from msgspec import Struct
from rich.console import Group, RenderableType

import unknot
from unknot.cli.demo import admission, crash, interlock, knots
from unknot.cli.output import JsonFlag, progress, show
from unknot.cli.pages import HtmlOption, check_html, write_html
from unknot.core.log import log
from unknot.replay.driver import Observer


class Demo(Struct, frozen=True, kw_only=True):
    """What each part of the demo found."""

    version: int = 2
    knots: knots.Played
    interlock: interlock.Contrast
    admission: admission.Comparison
    crash: crash.Resumed


def demo(*, json: JsonFlag = False, html: HtmlOption = None) -> None:
    """See deadlocks broken, the interlock and its cure, promises kept, and a run resumed."""
    if html is not None:
        check_html(html)
    with progress() as bar:
        bar.add_task("Running agents", total=None)
        report = run() if html is None else _run_and_record(html)
    show(report, render, json=json)


def _run_and_record(html: Path) -> Demo:
    from unknot.dashboard.simulations import Recorder
    from unknot.dashboard.view import Recording, Story

    failure, cure = Recorder(), Recorder(interval=0.1)
    report = run(failure, cure)
    runs = [
        failure.run("Without tickets", "aborts queue with the work; an operator ends it"),
        cure.run("With tickets", "aborts have a lane of their own, and an order"),
    ]
    story = Story(*interlock.explain(report.interlock))
    write_html(html, Recording("The same jobs twice, in simulated time", runs, story=story))
    return report


def run(failure: Observer | None = None, cure: Observer | None = None) -> Demo:
    """Run every part. The observers watch the interlock and its cure."""
    level = log.level
    log.setLevel(logging.ERROR)  # the alarms are in the report
    try:
        return Demo(
            knots=unknot.run(knots.run),
            interlock=interlock.run(failure, cure),
            admission=admission.run(),
            crash=crash.run(),
        )
    finally:
        log.setLevel(level)


def render(report: Demo) -> RenderableType:
    """The parts in turn, for a terminal."""
    return Group(
        knots.render(report.knots),
        "",
        interlock.render(report.interlock),
        "",
        admission.render(report.admission),
        "",
        crash.render(report.crash),
    )
