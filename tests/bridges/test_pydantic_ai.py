import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import msgspec
from pydantic_ai import Agent, Tool

from tests.bridges.agent_libraries import Runner, calling, on_pydantic_ai
from unknot import Actor, Recovery
from unknot.bridges import from_thread, tools


class Cat(msgspec.Struct, tag=True):
    lives: Annotated[int, msgspec.Meta(le=9)]


class Dog(msgspec.Struct, tag=True):
    friend: "Dog | None" = None


class Owner(TypedDict):
    name: str


class Vet(Actor):
    async def see(self, pet: Cat | Dog, owner: Owner, urgent: bool = False) -> str:
        """Book a visit.

        Args:
            pet: who is ill
            urgent: whether it can wait
        """
        return f"{pet} of {owner['name']}"


async def test_the_model_is_shown_the_handlers_schema(open_world):
    async with open_world() as world:
        await world.spawn(Vet, "vet")
        kit = tools(world.ref(Vet, "vet"))
        arguments = {"pet": {"type": "Dog", "friend": {"type": "Dog"}}, "owner": {"name": "Al"}}
        answer = await on_pydantic_ai(kit, calling(("see", arguments)))
    assert answer == "Dog(friend=Dog(friend=None)) of Al"
    shown = Tool(kit[0]).tool_def
    schema = shown.parameters_json_schema
    assert (shown.name, shown.description) == ("see", "Book a visit.")
    assert schema["required"] == ["pet", "owner"]
    assert schema["properties"]["urgent"]["description"] == "whether it can wait"
    pet = schema["properties"]["pet"]
    assert pet["description"] == "who is ill"
    assert pet["anyOf"][0]["properties"]["lives"] == {"type": "integer", "maximum": 9}
    assert "$ref" not in str(pet)


async def test_a_sync_tool_in_the_apps_own_executor_stays_in_its_chain(open_world):
    def advise() -> str:
        return from_thread(*tools(a, only=["advise"]))

    async def work():
        with ThreadPoolExecutor(1) as pool, Agent.using_thread_executor(pool):
            return await on_pydantic_ai([advise], calling(("advise", {})))

    async with open_world(recovery=Recovery(grace=3600.0)) as world, asyncio.timeout(60):
        a = await world.spawn(lambda: Runner(work), "a")
        assert (await a.work()).startswith("DeadlockError: ")
