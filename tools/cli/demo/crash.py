"""An agent's domain crashes in the middle of a run, which then resumes. In simulated time."""

import asyncio
from collections.abc import Callable

from msgspec import Struct
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unknot import DurableActor, Federation, resumable, start, step
from unknot.testing import Crash, Faults, simulate

STEPS = ("read the complaint", "look up the order", "pay the refund", "write the reply")
STEP_SECONDS, CRASH_AT, DOWN_FOR = 2.0, 7.0, 20.0


class Case(Struct):
    """The assistant's stored state."""

    settled: list[str] = []


class Assistant(DurableActor[Case]):
    """A durable agent that settles a complaint in several steps."""

    def __init__(self, on_work: Callable[[str], None]) -> None:
        self._on_work = on_work

    @resumable
    async def settle(self, order: str) -> list[str]:
        for name in STEPS:
            await step(name, self._work, name)
        self.state.settled.append(order)
        return self.state.settled

    async def _work(self, name: str) -> None:
        self._on_work(name)
        await asyncio.sleep(STEP_SECONDS)  # stands for a call to a model or a tool


class Step(Struct, frozen=True):
    """One step of the run."""

    name: str
    began: list[float]
    """The simulated second of each time that its work was begun."""


class Resumed(Struct, frozen=True):
    """What the run did on either side of the crash, and the orders that it left settled."""

    steps: list[Step]
    settled: list[str]
    finished_at: float


def run() -> Resumed:
    """Start the run in a simulation that crashes the assistant's domain."""
    return simulate(_settle, faults=Faults(crashes=[Crash("desk", CRASH_AT, DOWN_FOR)]))


async def _settle(federation: Federation) -> Resumed:
    began: dict[str, list[float]] = {name: [] for name in STEPS}
    clock = asyncio.get_running_loop().time
    desk, web = await federation.domain("desk"), await federation.domain("web")
    await desk.host(lambda: Assistant(lambda name: began[name].append(clock())), "chat")
    job = await start(web.ref(Assistant, "desk/chat/ann").settle)("A17")
    settled = await job.result()
    return Resumed([Step(name, times) for name, times in began.items()], settled, clock())


def render(report: Resumed) -> RenderableType:
    """The run's steps, for a terminal."""
    table = Table("step", "before the crash", "after it", box=None, pad_edge=False)
    for each in report.steps:
        first, *again = each.began
        before = f"{'cut off; began' if again else 'ran'} at {first:.0f} s"
        after = ", ".join(f"ran again at {time:.0f} s" for time in again)
        table.add_row(each.name, before, after or "its stored result is used")
    story = (
        f"Its domain crashes at {CRASH_AT:g} simulated seconds, and is down for {DOWN_FOR:g}. "
        f"Nobody calls again, and the run finishes at {report.finished_at:.0f} s."
    )
    title = Text("A run survives a crash", "bold")
    return Group(title, Text(story), Padding(table, (1, 2), expand=False))
