"""Measure unknot beside its peers. A wrong result fails the run."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from benchmarks import report
from benchmarks.harness import WrongResult
from benchmarks.runner import Results, run_suite, suite_names, this_machine


def parse_options() -> argparse.Namespace:
    known = suite_names()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--charts", type=Path, metavar="DIR", help="write SVG charts there")
    options = parser.parse_intermixed_args()

    def refuse(cause: str) -> None:
        parser.exit(2, f"benchmarks: {cause}\n")

    options.suites = list(dict.fromkeys(options.suites)) or known
    for name in options.suites:
        if name not in known:
            refuse(f"no suite is named {name!r}; choose from {', '.join(known)}")
    if options.charts:
        if not find_spec("matplotlib"):
            refuse("--charts needs matplotlib, which `make bench` installs")
        try:
            options.charts.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            refuse(f"cannot keep charts in {options.charts}: {error.strerror}")
    return options


def run_with_progress(name: str, done: int, options: argparse.Namespace) -> Results:
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"running {name} ({done + 1}/{len(options.suites)})", highlight=False)
        return run_suite(name, options.quick)
    columns = SpinnerColumn(), "{task.description}", MofNCompleteColumn(), TimeElapsedColumn()
    # Redrawn seldom, so that it takes little from what is being measured.
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        progress.add_task(name, completed=done + 1, total=len(options.suites))
        return run_suite(name, options.quick)


def draw_charts(results: Results, folder: Path) -> None:
    from benchmarks.charts import draw  # matplotlib is optional

    for table in results.tables:
        if table.chart:
            draw(table, table.chart, folder / f"{table.key}.svg")


def main() -> None:
    options = parse_options()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    suites: dict[str, Results] = {}
    for done, name in enumerate(options.suites):
        try:
            suites[name] = run_with_progress(name, done, options)
        except WrongResult as error:
            sys.exit(f"benchmarks: wrong result in {name}: {error}")
        if not options.json:
            report.show_suite(console, suites[name])
        if options.charts:
            draw_charts(suites[name], options.charts)
    if options.json:
        print(report.as_json(this_machine(), options.quick, suites))
    else:
        report.show_summary(console, this_machine(), options.quick, suites)


if __name__ == "__main__":
    main()
