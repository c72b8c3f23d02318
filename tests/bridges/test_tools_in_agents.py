"""What holds under both libraries."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import msgspec
import pydantic
import pytest

from tests.bridges.agent_libraries import (
    Gate,
    Runner,
    calling,
    eventually,
    on_langgraph,
    on_pydantic_ai,
)
from unknot import (
    SLA,
    Actor,
    Admission,
    DeadlineExceeded,
    Evictable,
    HopLimitExceeded,
    Recovery,
    call_options,
)
from unknot.bridges import from_thread, tools

NO_GRACE = Recovery(grace=3600.0)


@pytest.fixture(params=[on_pydantic_ai, on_langgraph])
def agent(request):
    return request.param


def in_thread(tool):
    def threaded() -> str:
        """Calls from a worker thread."""
        return from_thread(tool)

    threaded.__name__ = tool.__name__
    return threaded


@pytest.fixture(params=["async", "sync"])
def wrap(request):
    return in_thread if request.param == "sync" else lambda tool: tool


async def test_a_knot_through_parallel_calls_breaks_with_no_grace(open_world, agent, wrap):
    both_busy = asyncio.Barrier(2)

    def work(peer):
        kit = [
            *tools(world.ref(Runner, peer), only=["advise"]),
            *tools(world.ref(Runner, "idle"), only=["advise"], prefix="idle_"),
        ]

        async def run():
            await both_busy.wait()
            return await agent(list(map(wrap, kit)), calling(("advise", {}), ("idle_advise", {})))

        return run

    async with open_world(recovery=NO_GRACE) as world:
        await world.spawn(Runner, "idle")
        a = await world.spawn(lambda: Runner(work("b")), "a")
        b = await world.spawn(lambda: Runner(work("a")), "b")
        with call_options(priority=1):
            spared = asyncio.ensure_future(a.work())
        told = await b.work()
        assert told.startswith(f"DeadlockError: {a.address} is waiting for you; answer without it")
        assert await spared == f"{b.address} on it | {world.address('idle')} on it"
        assert len(world.seen("deadlock.broken")) == 1


@pytest.mark.parametrize("parallel", [1, 2])
async def test_cancelling_a_turn_cancels_its_tools_calls(open_world, agent, wrap, parallel):
    gate = Gate()
    async with open_world() as world:
        kit = [wrap(*tools(await world.spawn(lambda: gate, "gate", concurrency=2)))]
        script = calling(*[("enter", {})] * parallel)
        await world.spawn(lambda: Runner(lambda: agent(kit, script)), "a")
        turn = asyncio.ensure_future(world.ref(Runner, "a").work())
        await eventually(lambda: len(gate.log) == parallel)
        turn.cancel()
        await eventually(lambda: gate.log.count("cancelled") == parallel)
        assert await world.ref(Runner, "a").advise() == f"{world.address('a')} on it"
        assert turn.cancelled()
        assert world.seen("call.lost") == []


async def test_a_failed_turn_takes_its_siblings_calls_with_it(open_world, agent, wrap):
    gate, tasks_before = Gate(), asyncio.all_tasks()

    async def fail() -> str:
        """Fails once its sibling has started."""
        await eventually(lambda: gate.log)
        raise KeyError("no luck")

    async with open_world() as world:
        kit = [wrap(*tools(await world.spawn(lambda: gate, "gate"))), fail]
        script = calling(("enter", {}), ("fail", {}))
        await world.spawn(lambda: Runner(lambda: agent(kit, script)), "a")
        with pytest.raises(KeyError, match="no luck"):
            await world.ref(Runner, "a").work()
        await eventually(lambda: gate.log == ["entered", "cancelled"])
        await eventually(lambda: asyncio.all_tasks() <= tasks_before)


class Relay(Actor):
    def __init__(self, agent, script):
        self._agent, self._script = agent, script

    async def hand_over(self, task: str) -> str:
        name = {"a": "b", "b": "a"}[self.address[-1]]
        domain = self.domain.name if self.domain.name == "home" else f"{name}-domain"
        return await self._agent(tools(self.ref(Relay, f"{domain}/{name}")), self._script)


async def relay(world, agent, script):
    for name in "ab":
        await world.spawn(lambda: Relay(agent, script), name, concurrency=8)
    with call_options(max_hops=4):
        return await world.ref(Relay, "a").hand_over("it")


async def test_the_hop_limit_ends_an_endless_hand_over(open_world, agent):
    async with open_world() as world:
        answer = await relay(world, agent, calling(("hand_over", {"task": "it"})))
    assert answer.startswith("HopLimitExceeded: this task has been handed on too many times")


async def test_it_ends_even_if_no_model_listens(open_world, agent):
    steps = []

    def stubborn(results):
        steps.append(results)
        return [("hand_over", {"task": "it"})]

    async with open_world() as world:
        with pytest.raises(HopLimitExceeded):
            await relay(world, agent, stubborn)
    # The first agent tries four times. Each time two hand it on, and the last tries four times.
    assert len(steps) == 4 * (1 + 2 + 4)


class Colour(pydantic.BaseModel):
    name: str


class Part(msgspec.Struct, rename="camel"):
    part_count: Annotated[int, msgspec.Meta(ge=1)]
    colour: Colour | None = None
    spares: "list[Part]" = []


@dataclass
class Delivery:
    day: date


@dataclass
class Order:
    parts: list[Part]
    delivery: Delivery


class Shop(Actor):
    async def order(self, parts: list[Part], /, delivery: Delivery, *, colour: Colour) -> Order:
        assert (type(delivery.day), type(colour), type(parts[0].spares[0])) == (date, Colour, Part)
        return Order([Part(parts[0].part_count + 1, colour)], delivery)

    async def copy(self, part: Part) -> Part:
        return part


async def test_structs_dataclasses_and_models_go_in_and_come_out(open_world, agent):
    arguments = {
        "parts": [{"partCount": 1, "colour": {"name": "blue"}, "spares": [{"partCount": 5}]}],
        "delivery": {"day": "2030-01-02"},
        "colour": {"name": "red"},
    }
    async with open_world() as world:
        await world.spawn(Shop, "shop")
        answer = await agent(tools(world.ref(Shop, "shop")), calling(("order", arguments)))
    assert json.loads(answer) == {
        "parts": [{"partCount": 2, "colour": {"name": "red"}, "spares": []}],
        "delivery": {"day": "2030-01-02"},
    }


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [({}, "Field required"), ({"part": {"partCount": 0}}, "Expected `int` >= 1")],
)
async def test_a_model_can_correct_wrong_arguments(open_world, agent, wrong, complaint):
    def script(results):
        if not results:
            return [("copy", wrong)]
        assert complaint in results[0]
        return results[1] if results[1:] else [("copy", {"part": {"partCount": 1}})]

    async with open_world() as world:
        await world.spawn(Shop, "shop")
        answer = await agent(tools(world.ref(Shop, "shop")), script)
    assert json.loads(answer)["partCount"] == 1


async def test_a_refusal_reaches_the_model_and_a_counter_can_be_taken(open_world, agent):
    gate, taken = Gate(), []

    def accept(counter):
        taken.append(counter)
        gate.opened.set()
        return isinstance(counter, Evictable)

    async with open_world() as world:
        ref = await world.spawn(lambda: gate, "gate", admission=Admission(evictable=["enter"]))
        strict = tools(world.ref(Gate, "gate"), sla=SLA(60.0))
        lenient = tools(world.ref(Gate, "gate"), sla=SLA(60.0), accept=accept)
        load = asyncio.gather(ref.enter(), strict[0]())
        await eventually(lambda: world.seen("delegation.accepted"))
        refusal = await agent(strict, calling(("enter", {})))
        assert refusal.startswith("SLALoadAssumptionUncertifiable: ")
        assert str(Evictable()) in refusal
        assert await agent(lenient, calling(("enter", {}))) == "through"
        assert await load == ["through", "through"]
        assert taken[-1] == Evictable()
        assert world.seen("delegation.accepted")[-1].basis == "evictable"


async def test_a_sync_tool_keeps_its_chains_limits(open_world, agent):
    errors = []

    def enter() -> str:
        """Calls with the ref itself, so errors are raised."""
        try:
            with call_options(timeout=0.01):
                return from_thread(world.ref(Gate, "gate").enter)
        except (DeadlineExceeded, HopLimitExceeded) as error:
            errors.append(type(error))
            return "failed"

    async with open_world() as world:
        await world.spawn(Gate, "gate")
        await world.spawn(lambda: Runner(lambda: agent([enter], calling(("enter", {})))), "a")
        await world.ref(Runner, "a").work()
        with call_options(max_hops=1):
            await world.ref(Runner, "a").work()
    assert errors == [DeadlineExceeded, HopLimitExceeded]
