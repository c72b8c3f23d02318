"""`unknot explore`: runs a user's scenario under many schedules, and reports each finding once."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

from cyclopts import Parameter
from msgspec import Struct
from rich.console import Group, RenderableType
from rich.text import Text

from unknot import Recovery, RecoveryInterlockError, testing
from unknot.cli.loading import load_async
from unknot.cli.output import BadInput, Flag, JsonFlag, plain, progress, show
from unknot.core.checks import require_count
from unknot.policies.recovery.settings import ModeName
from unknot.testing.exploration import DEFAULT_SEEDS, SLOW_LINKS
from unknot.testing.simulation import DEFAULT_RECOVERY

FOUND_SOMETHING = 1
INTERRUPTED = 130
MAX_DISTINCT = 100


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Options:
    """All that decides a run, apart from its seed."""

    delay: Annotated[
        str, Parameter(help="Seconds that a packet between domains takes: MOST, or LEAST:MOST.")
    ] = str(SLOW_LINKS.delay[1])
    loss: Annotated[float, Parameter(help="The share of packets lost, from 0 to 1.")] = 0.0
    duplicate: Annotated[float, Parameter(help="The share of packets repeated.")] = 0.0
    mode: Annotated[ModeName, Parameter(help="The recovery mode.")] = DEFAULT_RECOVERY.mode
    timeout: Annotated[float, Parameter(help="The recovery timeout.")] = DEFAULT_RECOVERY.timeout
    unsafe: Annotated[Flag, Parameter(help="Allow recovery settings that can interlock.")] = False
    limit: Annotated[float, Parameter(help="Fail a run after these virtual seconds.")] = 3600.0

    def faults(self) -> testing.Faults:
        least, colon, most = self.delay.rpartition(":")
        try:
            delay = (float(least) if colon else 0.0, float(most))
        except ValueError:
            raise BadInput(
                f"--delay takes seconds, as in 0.05 or 0.01:0.05, not {self.delay!r}"
            ) from None
        return testing.Faults(delay, self.loss, self.duplicate)

    def recovery(self) -> Recovery:
        return Recovery(self.mode, timeout=self.timeout, unsafe=self.unsafe)

    def arguments(self) -> Iterator[str]:
        for name, value in asdict(self).items():
            if value != getattr(_DEFAULTS, name):
                yield from [f"--{name}"] if value is True else [f"--{name}", str(value)]


_DEFAULTS = Options()


class Distinct(Struct):
    """A finding as its first seed showed it. `runs` counts the runs that showed its like."""

    message: str
    where: str
    cycle: tuple[str, ...]
    seed: int
    repeat: str
    runs: int = 0


class Findings(Struct, kw_only=True):
    """The distinct deadlocks and failures of all the runs."""

    version: int = 1
    scenario: str
    runs: int = 0
    deadlocked_runs: int = 0
    failed_runs: int = 0
    interrupted: bool = False
    deadlocks: list[Distinct] = []
    failures: list[Distinct] = []
    left_out: int = 0
    """Findings unlike any of the first `MAX_DISTINCT` in their list."""


def explore(
    scenario: str,
    /,
    *,
    seeds: int | None = None,
    seed: int | None = None,
    options: Options = _DEFAULTS,
    allow_deadlocks: Flag = False,
    json: JsonFlag = False,
) -> None:
    """Find the deadlocks and hangs in your app, by running it under many schedules.

    Exits with 0 if it finds nothing, 1 if it finds something, and 2 on bad input.

    Parameters
    ----------
    scenario
        An async function that takes a federation, as module:name or path/file.py:name.
    seeds
        How many schedules to try; 1000 unless given.
    seed
        Run only this schedule, and show what the scenario prints.
    allow_deadlocks
        Exit with 0 if the app got over every deadlock.
    """
    if seed is not None and seeds is not None:
        raise BadInput("--seed repeats one run and --seeds tries many: give only one of them")
    try:
        count = DEFAULT_SEEDS if seeds is None else seeds
        require_count("--seeds", count)
        faults, recovery = options.faults(), options.recovery()
        function = load_async(scenario)
        run = partial(
            testing.explore, function, faults=faults, recovery=recovery, limit=options.limit
        )
        tally = _Tally(scenario, options)
        _search(run, range(count) if seed is None else range(seed, seed + 1), tally)
    except (TypeError, ValueError, RecoveryInterlockError) as error:
        # These are about the settings: what the scenario raises is a finding.
        raise BadInput(str(error).replace("unsafe=True", "--unsafe")) from None
    report = tally.report
    show(report, render, json=json)
    if report.interrupted:
        sys.exit(INTERRUPTED)
    if report.failures or (report.deadlocks and not allow_deadlocks):
        sys.exit(FOUND_SOMETHING)


class _Tally:
    """Adds up the runs' findings, and keeps each distinct one once."""

    def __init__(self, scenario: str, options: Options) -> None:
        self.report = Findings(scenario=scenario)
        self._options = options
        self._seen: dict[Hashable, Distinct] = {}

    def add(self, run: testing.Exploration) -> None:
        report = self.report
        for finding in run.deadlocks:
            self._count(report.deadlocks, finding.message, finding)
        for finding in run.failures:
            # One fault reads differently from run to run in its numbers and the order of its waits.
            lines = frozenset(re.sub(r"\d+(\.\d+)?", "0", finding.message).splitlines())
            self._count(report.failures, (finding.where, lines), finding)
        report.runs += run.runs
        report.deadlocked_runs += bool(run.deadlocks)
        report.failed_runs += len(run.failures)

    def _count(self, listed: list[Distinct], key: Hashable, found: testing.Finding) -> None:
        if key not in self._seen:
            if len(listed) == MAX_DISTINCT:
                self.report.left_out += 1
                return
            words = ["unknot", "explore", self.report.scenario, "--seed", str(found.seed)]
            repeat = shlex.join([*words, *self._options.arguments()])
            self._seen[key] = Distinct(found.message, found.where, found.cycle, found.seed, repeat)
            listed.append(self._seen[key])
        self._seen[key].runs += 1


def _search(run: Callable[..., testing.Exploration], seeds: range, tally: _Tally) -> None:
    """One seed at a time, so that memory stays flat and Ctrl-C keeps what has been found."""
    report = tally.report
    report.interrupted = True
    with _ctrl_c() as pressed, progress() as bar, _app_output(shown=len(seeds) == 1):
        task = bar.add_task("Exploring", total=len(seeds))
        for seed in seeds:
            if pressed:
                return
            tally.add(run(seeds=[seed]))
            bar.update(task, advance=1, description=_summary(report))
        report.interrupted = False


@contextmanager
def _ctrl_c() -> Iterator[list[int]]:
    """The first press lets the present run end cleanly. The second does not wait for it."""
    pressed: list[int] = []

    def on_first_press(number: int, _: object) -> None:
        pressed.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, on_first_press)
    try:
        with suppress(KeyboardInterrupt):
            yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def _app_output(*, shown: bool) -> Iterator[None]:
    """Stdout is for the report, and a thousand copies of what the app prints help nobody."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        output = sys.stderr if shown else nowhere
        with redirect_stdout(output), redirect_stderr(output):
            yield


def render(report: Findings) -> RenderableType:
    """The findings, for a terminal."""
    blocks = [_block("Deadlock", "yellow", found, report.runs) for found in report.deadlocks]
    blocks += [_block("Failure", "red", found, report.runs) for found in report.failures]
    if report.left_out:
        blocks.append(Text(f"{report.left_out} more findings are not shown."))
    prefix = "Interrupted after " if report.interrupted else ""
    return Group(*blocks, Text(f"{prefix}{_summary(report)}.", "bold"))


def _summary(report: Findings) -> str:
    return f"{_runs(report.runs)}: {report.deadlocked_runs} deadlocked, {report.failed_runs} failed"


def _runs(count: int) -> str:
    return f"{count} run" if count == 1 else f"{count} runs"


def _block(title: str, colour: str, found: Distinct, runs: int) -> Text:
    """Never wrapped, so that the command can be copied."""
    text = Text(no_wrap=True, overflow="ignore")
    text.append(f"{title} in {found.runs} of {_runs(runs)}\n", f"bold {colour}")
    place = [f"at {found.where}"] if found.where else []
    for line in [*found.message.splitlines(), *place, f"repeat: {found.repeat}"]:
        text.append(f"  {plain(line)}\n")
    return text
