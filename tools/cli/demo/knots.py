"""Agents consult each other until they deadlock. Every figure is read from the running system."""

import asyncio
from functools import partial
from time import perf_counter

from msgspec import Struct
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unknot import Actor, DeadlockError, Event, Federation, call_options
from unknot.core.address import parse
from unknot.core.events import DeadlockBroken

THINKING_SECONDS = 0.05
MAX_ATTEMPTS = 5
TIMEOUT_SECONDS = 30.0


class Job(Struct, frozen=True):
    """One piece of work.

    `agent` drafts something, and stays busy with it until `adviser` has commented.
    """

    agent: str
    adviser: str
    priority: int = 0


class Scene(Struct, frozen=True):
    """Some jobs that deadlock.

    An agent has one slot for each of its jobs, so the jobs leave it none to advise with.
    """

    title: str
    story: str
    jobs: list[Job]


SCENES = [
    Scene(
        "A ring through three domains",
        "Each agent asks the next for advice. No domain sees more than its own waits.",
        [
            Job("alpha/planner", "beta/analyst"),
            Job("beta/analyst", "gamma/critic"),
            Job("gamma/critic", "alpha/planner"),
        ],
    ),
    Scene(
        "A pool runs out of slots",
        "Both of the coder's slots wait for the tester, whose urgent job needs the coder.",
        [
            Job("alpha/coder", "gamma/tester"),
            Job("alpha/coder", "gamma/tester"),
            Job("gamma/tester", "alpha/coder", priority=1),
        ],
    ),
    Scene(
        "Two knots at once",
        "Both pass through beta. Each gets its own ticket and costs one call.",
        [
            Job("alpha/buyer", "beta/seller"),
            Job("beta/seller", "alpha/buyer"),
            Job("beta/writer", "gamma/editor"),
            Job("gamma/editor", "beta/writer"),
        ],
    ),
]


class Knot(Struct, frozen=True):
    """A deadlock that a scene ran into, and how it was broken."""

    cycle: tuple[str, ...]
    ticket: tuple[int, str]
    victim: str
    seconds_to_break: float
    """From the last call that an agent of the cycle sent, until the victim was withdrawn."""


class Finished(Struct, frozen=True):
    """A job's result, and the attempts that it took."""

    job: Job
    attempts: int
    result: str


class Outcome(Struct, frozen=True):
    """What happened in one scene."""

    title: str
    story: str
    knots: list[Knot]
    finished: list[Finished]
    waits_left: int


class Played(Struct, frozen=True):
    """The outcome of each scene."""

    scenes: list[Outcome]


class Agent(Actor):
    """An agent that needs another's advice to finish a draft."""

    def __init__(self, asked_at: dict[str, float]) -> None:
        self._asked_at = asked_at

    async def draft(self, adviser: str) -> str:
        await asyncio.sleep(THINKING_SECONDS)  # stands for a call to a model
        self._asked_at[self.address] = perf_counter()
        return await self.ref(Agent, adviser).advise()

    async def advise(self) -> str:
        return f"advised by {self.address}"


async def run() -> Played:
    """Play each scene."""
    return Played([await _play(scene) for scene in SCENES])


async def _play(scene: Scene) -> Outcome:
    asked_at: dict[str, float] = {}
    knots: list[Knot] = []

    def record(event: Event) -> None:
        if isinstance(event, DeadlockBroken):
            seconds = perf_counter() - max(asked_at[address] for address in event.cycle)
            knots.append(Knot(event.cycle, event.ticket, event.victim, seconds))

    async with Federation() as federation:
        federation.subscribe(record)
        domains = {name: await federation.domain(name) for name in ("alpha", "beta", "gamma")}
        addresses = [job.agent for job in scene.jobs]
        agents = {}
        for address in dict.fromkeys(addresses):
            domain, name, _ = parse(address)
            agents[address] = await domains[domain].spawn(
                partial(Agent, asked_at), name, concurrency=addresses.count(address)
            )
        finished = await asyncio.gather(*(_finish(job, agents[job.agent]) for job in scene.jobs))
        return Outcome(scene.title, scene.story, knots, finished, len(federation.snapshot().waits))


async def _finish(job: Job, agent: Agent, attempt: int = 1) -> Finished:
    """Retry from outside the turn, since ending the turn is what frees the agent's slot."""
    try:
        with call_options(priority=job.priority, timeout=TIMEOUT_SECONDS):
            return Finished(job, attempt, await agent.draft(job.adviser))
    except DeadlockError:
        if attempt == MAX_ATTEMPTS:
            raise
    return await _finish(job, agent, attempt + 1)


def render(report: Played) -> RenderableType:
    """The scenes, for a terminal."""
    blocks: list[RenderableType] = []
    for scene in report.scenes:
        table = Padding(_table(scene), (1, 2), expand=False)
        blocks += [Text(scene.title, "bold"), Text(scene.story), table]
    knots = sum(len(scene.knots) for scene in report.scenes)
    jobs = sum(len(scene.finished) for scene in report.scenes)
    left = sum(scene.waits_left for scene in report.scenes)
    summary = f"{knots} deadlocks broken, {jobs} jobs finished, {left} waits left."
    return Group(*blocks, Text(summary, "bold"))


def _table(scene: Outcome) -> Table:
    table = Table.grid(padding=(0, 2))
    for knot in scene.knots:
        time, issuer = knot.ticket
        table.add_row(Text("cycle", "red"), " -> ".join([*knot.cycle, knot.cycle[0]]))
        table.add_row("ticket", f"{time}, issued by {issuer}")
        table.add_row("victim", f"the queued call to {knot.victim}, which never ran")
        table.add_row("broken in", f"{knot.seconds_to_break * 1000:.1f} ms")
    for done in scene.finished:
        retried = f" (gave way; attempt {done.attempts})" if done.attempts > 1 else ""
        table.add_row(Text("finished", "green"), f"{done.job.agent}, {done.result}{retried}")
    return table
