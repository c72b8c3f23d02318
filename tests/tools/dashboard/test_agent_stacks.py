"""A stuck turn's stack reaches the app's own line inside an agent library."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from unknot import Actor, Federation, tell


async def look_up() -> str:
    await asyncio.Event().wait()


class Assistant(Actor):
    async def answer(self) -> None:
        await Agent(TestModel(), tools=[look_up]).run("Where is my order?")


@pytest.mark.virtual
async def test_a_turn_that_hangs_in_a_tool_awaits_at_that_tool():
    async with Federation(shutdown=0) as federation:
        assistant = await (await federation.domain("desk")).spawn(Assistant, "assistant")
        await tell(assistant.answer)
        await asyncio.sleep(130)
        (turn,) = federation.snapshot().stuck
        assert turn.awaits_at.endswith(" in look_up")
        assert turn.stack[0].endswith(" in Assistant.answer")
