"""Recovery itself deadlocks, and then the same jobs run under tickets. Both in virtual time.

Each domain's planner and the next domain's reviewer wait for each other. Reviews are urgent, so
the victim of each knot is queued in the next domain. Nothing else is arranged.
"""

import asyncio
import random
from contextlib import ExitStack
from functools import partial

from msgspec import Struct
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unknot import Actor, DeadlockError, Event, Federation, Recovery, call_options
from unknot.core.events import RecoveryInterlocked, RecoveryStalled
from unknot.journal.phrases import counted
from unknot.policies.recovery.settings import ModeName
from unknot.replay.driver import Observer, attach
from unknot.testing import Faults, simulate

DOMAINS = ("alpha", "beta", "gamma")
LINKS = Faults(delay=(0.020, 0.025))
SCAN_SECONDS = 0.5
MINUTES_UNTIL_DRAIN = 41


class Reading(Struct, frozen=True):
    """The counters after a minute that leaves a job unfinished."""

    minute: int
    turns_completed: int
    recoveries_in_progress: int


class Outcome(Struct, frozen=True):
    """How the jobs fared in one recovery mode. Times are virtual seconds from the start."""

    mode: ModeName
    readings: list[Reading]
    stalled_at: float | None
    interlocked: tuple[str, ...]
    """Each of these domains' aborts waited for the next."""
    drains: int
    deadlocks_broken: int
    jobs: int
    finished_at: float


class Contrast(Struct, frozen=True):
    """The same jobs under careless recovery, and under tickets."""

    failure: Outcome
    cure: Outcome


class Colleague(Actor):
    """An agent that consults another, and comments when it is consulted."""

    async def consult(self, peer: str, thinking: float) -> None:
        await asyncio.sleep(thinking)
        await self.ref(Colleague, peer).comment()

    async def comment(self) -> None:
        pass


def run(failure: Observer | None = None, cure: Observer | None = None) -> Contrast:
    """Play the scenario in the autonomous mode, and then in the ticketed one."""
    return Contrast(failure=play("autonomous", failure), cure=play("ticketed", cure))


def play(mode: ModeName, observer: Observer | None = None, *, seed: int = 0) -> Outcome:
    """Run the scenario on a loop of its own. `observer` is handed the federation first, on that
    loop, so it can subscribe and set timers."""
    recovery = Recovery(
        mode, probe_after=SCAN_SECONDS, scan_interval=SCAN_SECONDS, unsafe=mode == "autonomous"
    )
    return simulate(partial(_scenario, mode, observer), seed=seed, faults=LINKS, recovery=recovery)


async def _scenario(mode: ModeName, observer: Observer | None, federation: Federation) -> Outcome:
    with ExitStack() as stack:
        attach(observer, federation, stack)
        return await _run_jobs(mode, federation)


async def _run_jobs(mode: ModeName, federation: Federation) -> Outcome:
    events: list[Event] = []
    federation.subscribe(events.append)
    jobs = await _start_jobs(federation)
    readings: list[Reading] = []
    drains, before = 0, federation.snapshot().counters.completed
    while (await asyncio.wait(jobs, timeout=60))[1]:
        snapshot = federation.snapshot()
        turns, before = snapshot.counters.completed - before, snapshot.counters.completed
        readings.append(Reading(len(readings) + 1, turns, len(snapshot.recoveries)))
        if len(readings) >= MINUTES_UNTIL_DRAIN:
            drains += 1
            await federation.drain()
    return Outcome(
        mode,
        readings,
        stalled_at=next((e.time for e in events if isinstance(e, RecoveryStalled)), None),
        interlocked=next((e.domains for e in events if isinstance(e, RecoveryInterlocked)), ()),
        drains=drains,
        deadlocks_broken=federation.snapshot().counters.deadlocks_broken,
        jobs=len(await asyncio.gather(*jobs)),
        finished_at=asyncio.get_running_loop().time(),
    )


async def _start_jobs(federation: Federation) -> list[asyncio.Task[None]]:
    agents = {}
    for name in DOMAINS:
        domain = await federation.domain(name)
        for role in ("planner", "reviewer"):
            agents[f"{name}/{role}"] = await domain.spawn(Colleague, role)
    jobs = []
    for here, there in zip(DOMAINS, DOMAINS[1:] + DOMAINS[:1], strict=True):
        planner, reviewer = f"{here}/planner", f"{there}/reviewer"
        jobs.append(_finish(agents[planner], reviewer, thinking=0.2, priority=0))
        jobs.append(_finish(agents[reviewer], planner, thinking=0.1, priority=1))
    return list(map(asyncio.create_task, jobs))


async def _finish(agent: Colleague, peer: str, *, thinking: float, priority: int) -> None:
    """The simulation's time limit bounds the retries."""
    while True:
        try:
            with call_options(priority=priority):
                return await agent.consult(peer, thinking)
        except DeadlockError:
            await asyncio.sleep(random.uniform(0, 3))


def explain(report: Contrast) -> tuple[str, list[str]]:
    """The outcome, and what a newcomer needs to follow it, for the page."""
    failure, cure = report.failure, report.cure
    minutes = counted(round(failure.finished_at / 60), "minute")
    headline = (
        f"With tickets, {counted(cure.jobs, 'job')} finish in {cure.finished_at:.1f} s. "
        f"Without them, the same jobs take {minutes} and need an operator."
    )
    return headline, [
        f"Agents in {len(DOMAINS)} domains, each a service of its own, consult each other and "
        f"form {counted(cure.deadlocks_broken, 'deadlock')}, or knots. To break a knot, a domain "
        "asks its neighbour to abort one call.",
        "Without tickets, all ask at once, and none reads a request until its own is answered. "
        "So recovery itself deadlocks, for good. Here an operator ends that after "
        f"{MINUTES_UNTIL_DRAIN} minutes, by failing every open call.",
        "A ticket is a number that a domain takes before it breaks a knot. It puts all recoveries "
        "in one order, so they cannot wait for each other in a circle. Their messages also get a "
        "lane of their own, past the blocked work.",
    ]


def render(report: Contrast) -> RenderableType:
    """The failure and its cure, for a terminal."""
    return Group(
        Text("The interlock: recovery itself deadlocks (simulated time)", "bold"),
        Text("Three knots. Each domain sends its abort with the workload, and waits for the next."),
        _table(report.failure),
        Text("The cure: the same jobs under tickets", "bold"),
        Text("Aborts have a lane of their own, and only older tickets wait for younger ones."),
        _table(report.cure),
    )


def _table(outcome: Outcome) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_row("mode", outcome.mode)
    if outcome.stalled_at is not None:
        table.add_row(Text("alarm", "red"), f"recovery.stalled after {outcome.stalled_at:.1f} s")
    if circle := outcome.interlocked:
        table.add_row(Text("interlock", "red"), " -> ".join([*circle, circle[0]]))
    for reading in outcome.readings[::20]:
        table.add_row(
            f"minute {reading.minute}",
            f"{reading.turns_completed} turns completed, "
            f"{reading.recoveries_in_progress} recoveries in progress",
        )
    if outcome.drains:
        table.add_row("operator", f"drains every domain after {MINUTES_UNTIL_DRAIN} minutes")
    else:
        table.add_row("broken", f"{outcome.deadlocks_broken} deadlocks, with no operator")
    took = f"{outcome.jobs} jobs after {outcome.finished_at:,.1f} s"
    table.add_row(Text("finished", "green"), took)
    return Padding(table, (1, 2), expand=False)
