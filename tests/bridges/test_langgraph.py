import asyncio

import msgspec
from langchain_core.utils.function_calling import convert_to_openai_tool

from tests.bridges.agent_libraries import Runner, calling, eventually, on_langgraph
from unknot import Actor, Recovery
from unknot.bridges import tools


class Leg(msgspec.Struct):
    city: str


class Planner(Actor):
    async def plan(self, first: Leg, /, nights: int = 1) -> str:
        return f"{nights} in {first.city}"


async def test_a_handler_with_no_docstring_can_be_bound_to_a_model(open_world):
    async with open_world() as world:
        planner = await world.spawn(Planner, "planner")
        shown = convert_to_openai_tool(*tools(planner))["function"]
    assert (shown["name"], shown["description"]) == ("plan", f"Call plan of {planner.address}.")
    assert shown["parameters"]["required"] == ["first"]
    properties = shown["parameters"]["properties"]
    assert properties["first"]["properties"] == {"city": {"type": "string"}}
    assert properties["nights"] == {"type": "integer", "default": 1}


async def test_a_sibling_left_running_by_a_failed_graph_is_not_a_certain_wait(open_world):
    """The turn catches the failure and lives on, so `b` need only wait for it to end."""
    graph_failed = asyncio.Event()

    async def fail() -> str:
        """Fails once its sibling's call is queued."""
        await eventually(lambda: world.federation.snapshot().counters.queued)
        raise KeyError

    async def work():
        try:
            await on_langgraph([*tools(b), fail], calling(("advise", {}), ("fail", {})))
        except KeyError:
            graph_failed.set()
        await eventually(lambda: world.seen("deadlock.detected"))

    async def call_back():
        await graph_failed.wait()
        return await a.advise()

    async with open_world(recovery=Recovery(grace=3600.0)) as world:
        tasks_before = asyncio.all_tasks()
        a = await world.spawn(lambda: Runner(work), "a")
        b = await world.spawn(lambda: Runner(call_back), "b")
        assert await asyncio.gather(b.work(), a.work()) == [f"{a.address} on it", None]
        assert {event.certain for event in world.seen("deadlock.detected")} == {False}
        assert world.seen("deadlock.broken") == []
        await eventually(lambda: asyncio.all_tasks() <= tasks_before)
        await eventually(lambda: not world.federation.snapshot().recoveries)
