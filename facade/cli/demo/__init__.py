"""`unknot demo`. Each part is a module with a `Report`, a `run` and a `render`."""

from msgspec import Struct
from rich.console import Group, RenderableType

import unknot
from unknot.cli.demo import knots
from unknot.cli.output import JsonFlag, progress, show


class Report(Struct, frozen=True, kw_only=True):
    version: int = 1
    knots: knots.Report


def demo(*, json: JsonFlag = False) -> None:
    """Run agents in three domains, let them deadlock, and watch them recover."""
    with progress() as bar:
        bar.add_task("Running agents", total=None)
        report = unknot.run(run)
    show(report, render, json=json)


async def run() -> Report:
    return Report(knots=await knots.run())


def render(report: Report) -> RenderableType:
    return Group(knots.render(report.knots))
