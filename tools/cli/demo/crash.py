"""An agent's domain crashes in the middle of a conversation, in simulated time."""

import asyncio

from msgspec import Struct
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unknot import DomainUnreachable, DurableActor, Federation, once
from unknot.testing import Crash, Faults, simulate

CRASH_AT, DOWN_FOR, REMIND_AFTER = 11.0, 20.0, 25.0
THINKING_SECONDS = 2.0


class Memory(Struct):
    """The assistant's stored state."""

    heard: list[str] = []
    reminders: int = 0


class Assistant(DurableActor[Memory]):
    """A durable agent that remembers what it is told, and schedules a reminder."""

    async def say(self, text: str) -> list[str]:
        self.state.heard.append(text)
        if len(self.state.heard) == 1:
            self.schedule(self.remind, after=REMIND_AFTER)()
        await asyncio.sleep(THINKING_SECONDS)
        return self.state.heard

    async def remind(self) -> None:
        self.state.reminders += 1

    async def recall(self) -> Memory:
        return self.state


class Exchange(Struct, frozen=True):
    """One thing that was said to the assistant, and what it then remembered."""

    seconds: float
    said: str
    remembers: list[str] | None
    """None if the call failed."""


class Conversation(Struct, frozen=True):
    """The exchanges on either side of the crash, and the reminders that arrived."""

    exchanges: list[Exchange]
    reminders: int


def run() -> Conversation:
    """Hold the conversation in a simulation that crashes the assistant's domain."""
    return simulate(_converse, faults=Faults(crashes=[Crash("desk", CRASH_AT, DOWN_FOR)]))


async def _converse(federation: Federation) -> Conversation:
    desk, web = await federation.domain("desk"), await federation.domain("web")
    await desk.host(Assistant, "chat")
    assistant, clock = web.ref(Assistant, "desk/chat/ann"), asyncio.get_running_loop().time
    exchanges = []
    for at, text in [(0, "hello"), (CRASH_AT - 1, "refund"), (CRASH_AT + DOWN_FOR + 1, "refund")]:
        await asyncio.sleep(at - clock())
        try:
            remembers = await once(assistant.say, key=text)(text)
        except DomainUnreachable:
            remembers = None
        exchanges.append(Exchange(at, text, remembers))
    return Conversation(exchanges, (await assistant.recall()).reminders)


def render(report: Conversation) -> RenderableType:
    """The conversation, for a terminal."""
    table = Table("at", "Ann says", "the agent remembers", box=None, pad_edge=False)
    for each in report.exchanges:
        crashed = "(its domain crashes; the turn is rolled back)"
        remembers = crashed if each.remembers is None else ", ".join(each.remembers)
        table.add_row(f"{each.seconds:g} s", each.said, remembers)
    story = (
        f"Its domain is down for {DOWN_FOR:g} simulated seconds. Reminders that fell due "
        f"meanwhile, and ran when it came back: {report.reminders}."
    )
    title = Text("An agent survives a crash", "bold")
    return Group(title, Text(story), Padding(table, (1, 2), expand=False))
