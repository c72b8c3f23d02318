"""Results as tables for a terminal, or as JSON."""

import msgspec
import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from benchmarks.harness import Cell, Figure, Table
from benchmarks.runner import Machine, Results

FORMAT = 2


def as_json(machine: Machine, quick: bool, suites: dict[str, Results]) -> str:
    report = {"format": FORMAT, "machine": machine, "quick": quick, "suites": suites}
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def show_suite(console: Console, results: Results) -> None:
    for table in results.tables:
        console.print(_grid(table), "")
    for skipped in results.skipped:
        console.print(f"skipped {skipped.what}: {skipped.why}", style="yellow")


def show_summary(
    console: Console, machine: Machine, quick: bool, suites: dict[str, Results]
) -> None:
    console.print("Figures are medians; ± is half the distance between the quartiles.")
    if quick:
        console.print("A quick run shows that the suites work. Its figures mean little.")
    console.print(f"{machine.python} on {machine.system}, {machine.cores} × {machine.processor}")
    console.print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))
    console.print(", ".join(f"{name} took {each.seconds:.0f} s" for name, each in suites.items()))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _grid(table: Table) -> rich.table.Table:
    grid = rich.table.Table(
        title=Text(table.title, "bold"),
        title_justify="left",
        box=rich.box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    grid.add_column(overflow="fold")
    for column in table.columns:
        grid.add_column(column, justify="right", overflow="fold")
    for label, cells in table.rows.items():
        grid.add_row(label, *map(_cell, cells))
    return grid


def _cell(cell: Cell) -> Text:
    if isinstance(cell, str):
        return Text(cell)
    if not isinstance(cell, Figure):
        return Text(number(cell))
    text = Text(number(cell.median))
    if half := (cell.high - cell.low) / 2:
        text.append(f" ±{half / abs(cell.median):.0%}" if cell.median else f" ±{half:.2g}", "dim")
    return text
