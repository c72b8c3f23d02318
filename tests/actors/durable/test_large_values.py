"""Work on a large state, entry or reply is done off the loop, which must renew the lease."""

import asyncio
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import pytest

from unknot import DurableActor, Federation, InvalidCall, Log, once, reader

pytestmark = pytest.mark.one_loop
on_the_loop = []


class Spy(list):
    """Notes each time that it is encoded, or decoded, on the loop."""

    def __init__(self, items=()):
        super().__init__(items)
        self._note()

    def __iter__(self):
        self._note()
        return super().__iter__()

    def _note(self):
        if threading.current_thread() is threading.main_thread():
            on_the_loop.append(len(self))


LARGE = Spy(["x" * 200] * 6000)


@dataclass
class Book:
    version: int = 0
    lines: Spy | None = None
    notes: Log[str] = field(default_factory=Log)


class Ledger(DurableActor[Book]):
    async def grow(self) -> None:
        self.state.lines = LARGE

    async def bump(self) -> None:
        self.state.version += 1
        self.state.notes.append("bumped")

    async def export(self) -> Spy:
        return LARGE

    async def note(self, notes) -> list[str]:
        with pytest.raises(InvalidCall, match="not added to notes"):
            self.state.notes.extend([*notes, 1])
        self.state.notes.extend(notes)
        return await self.state.notes.read()

    @reader
    async def watch(self, meddles: bool = False) -> AsyncIterator[int]:
        self.state.version += meddles
        yield self.state.version
        async for _ in self.state.notes.follow():
            yield self.state.version


@pytest.fixture
async def ledger(tmp_path):
    async with Federation(store=tmp_path / "store.db") as federation:
        bank = await federation.domain("bank")
        await bank.host(Ledger, "ledger")
        on_the_loop.clear()
        yield bank.ref(Ledger, "bank/ledger/1")


async def test_a_state_grows_from_nothing_and_a_stream_follows_it(ledger):
    await ledger.grow()
    stream = ledger.watch()
    assert await anext(stream) == 0
    for version in (1, 2, 3):
        await ledger.bump()
        assert await anext(stream) == version
    await stream.aclose()
    assert on_the_loop == []


async def test_a_stream_that_changes_a_large_state_fails(ledger):
    await ledger.grow()
    stream = ledger.watch(meddles=True)
    await anext(stream)
    await ledger.bump()
    with pytest.raises(RuntimeError, match="changed the state"):
        await anext(stream)


async def test_a_reply_is_kept_and_repeated(ledger):
    replies = await asyncio.gather(*(once(ledger.export, key="k")() for _ in range(2)))
    assert on_the_loop == []
    assert replies == [LARGE, LARGE]


async def test_many_entries_are_added_together_or_not_at_all(ledger):
    notes = [str(number) for number in range(1200)]
    assert await ledger.note(notes) == notes
