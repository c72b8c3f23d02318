"""Between domains on one loop a request is opened at once. Nothing else may show that."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass

import pytest

from unknot import Actor, ActorNotFound, Federation, tell

SECRET = ContextVar("secret", default="unset")


@dataclass
class Witness:
    saw: str = ""

    def __post_init__(self):
        self.saw += f"{SECRET.get()} "


class Court(Actor):
    def __init__(self, log):
        self.log = log

    async def hear(self, witness: Witness) -> Witness:
        SECRET.set("callee's")
        return witness

    async def note(self, text: str) -> None:
        self.log.append(text)


@pytest.fixture
async def border():
    async with Federation() as federation:
        home, away, log = await federation.domain("home"), await federation.domain("away"), []
        await home.spawn(lambda: Court(log), "court")
        yield away.ref(Court, "home/court"), log


async def test_validators_see_nothing_of_the_sender_s_context(border):
    court, _ = border
    SECRET.set("caller's")
    assert (await court.hear(Witness())).saw == "caller's unset unset "


async def test_a_loop_of_tells_lets_the_receiver_run(border):
    court, log = border
    for number in range(5):
        await tell(court.note, str(number))
        assert len(log) >= number


async def test_a_call_does_not_overtake_a_tell(border):
    court, log = border
    await asyncio.gather(court.note("a"), tell(court.note, "b"), court.note("c"))
    assert log == ["a", "b", "c"]


async def test_a_call_that_could_not_be_sent_is_not_left_open():
    async with Federation() as federation:
        away = await federation.domain("away")
        with pytest.raises(ActorNotFound):
            await away.ref(Court, "nowhere/court").note("a")
        assert federation.snapshot().waits == []
