"""Spends never add up to more than a budget, and without faults one that fits is accepted."""

import asyncio
import gc
import random
from dataclasses import dataclass, field

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from tests.transport.app import eventually
from tests.world import until
from unknot import Actor, BudgetExceeded, Federation, UnknotError, call_options, spend, tell
from unknot.actors.border import budgets
from unknot.bridges import tools
from unknot.testing import Crash, Faults, Partition, simulate
from unknot.transport.nats import NatsTransport


class Spender(Actor):
    def __init__(self):
        self.gate = asyncio.Event()
        self.outcomes = []

    async def take(self, amount: float) -> None:
        await spend(amount)

    async def take_within(self, budget: float, other: "Spender", amounts: list[int]) -> list[bool]:
        with call_options(budget=budget):
            return await asyncio.gather(*(fits(other.take(amount)) for amount in amounts))

    async def take_later(self, amount: int) -> None:
        await self.gate.wait()
        self.outcomes.append(await fits(spend(amount)))

    async def take_afresh(self, other: "Spender", amount: int) -> None:
        with call_options(new_chain=True):
            await other.take(amount)

    async def each(self, amount: int):
        while True:
            await spend(amount)
            yield amount


async def fits(spending):
    try:
        await spending
    except BudgetExceeded:
        return False
    return True


async def spenders(world, *names):
    for name in names:
        await world.spawn(Spender, name, concurrency=100)
    return [world.ref(Spender, name) for name in names]


async def test_the_calls_of_a_block_share_its_budget(open_world):
    async with open_world() as world:
        a, b = await spenders(world, "a", "b")
        await a.take(10**9)  # there is no budget yet
        with call_options(budget=100):
            await spend(10)
            outcomes = await asyncio.gather(*(fits(each.take(20)) for each in [a, b] * 5))
            with pytest.raises(BudgetExceeded, match="10 is left of a budget of 100") as caught:
                await a.take(11)
            await b.take(10)
        assert sum(outcomes) == 4
        assert (caught.value.limit, caught.value.remaining, caught.value.started) == (100, 10, True)


async def test_a_nested_budget_draws_on_the_outer_one(open_world):
    async with open_world() as world:
        a, b = await spenders(world, "a", "b")
        with call_options(budget=50):
            assert await a.take_within(20, b, [15, 15]) == [True, False]
            # 80 fits the inner budget and not the outer. It must not crowd out the 25 meanwhile.
            assert await a.take_within(100, b, [80, 25, 25]) == [False, True, False]
            assert [await fits(spend(amount)) for amount in (11, 10)] == [False, True]


async def test_fractions_add_up_as_they_are_written(open_world):
    async with open_world() as world:
        [a] = await spenders(world, "a")
        with call_options(budget=0.3):
            assert [await fits(a.take(0.1)) for _ in range(4)] == [True, True, True, False]


async def test_a_stream_keeps_its_budget_and_a_new_chain_has_none(open_world):
    async with open_world() as world:
        a, b = await spenders(world, "a", "b")
        with call_options(budget=25):
            await a.take_afresh(b, 1000)
            stream = a.each(10)
        assert [await anext(stream), await anext(stream)] == [10, 10]
        assert not await fits(anext(stream))


@pytest.mark.parametrize("others", [0, 3])
async def test_a_tell_spends_after_the_block_until_the_budget_is_forgotten(
    open_world, monkeypatch, others
):
    monkeypatch.setattr(budgets, "MAX_KEPT", 2)
    async with open_world() as world:
        late = Spender()
        await world.spawn(lambda: late, "late")
        [a] = await spenders(world, "a")
        with call_options(budget=10):
            await tell(world.ref(Spender, "late").take_later, 7)
            await tell(world.ref(Spender, "late").take_later, 7)
        for _ in range(others):
            with call_options(budget=1):
                await a.take(1)
        gc.collect()
        late.gate.set()
        await until(lambda: len(late.outcomes) == 2)
        assert late.outcomes == [not (others and world.across), False]


async def test_a_budget_in_use_is_not_forgotten(open_world, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_KEPT", 2)
    async with open_world() as world:
        late = Spender()
        await world.spawn(lambda: late, "late")
        [a] = await spenders(world, "a")
        with call_options(budget=10):
            waiting = asyncio.ensure_future(world.ref(Spender, "late").take_later(7))
        for _ in range(4):
            with call_options(budget=1):
                await a.take(1)
        late.gate.set()
        await waiting
        assert late.outcomes == [True]


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), 10**400, "5", True, None])
async def test_an_amount_must_be_a_number_in_range(amount):
    with pytest.raises((TypeError, ValueError), match="amount must be"):
        await spend(amount)
    if amount is not None:
        with pytest.raises((TypeError, ValueError), match="budget must be"):
            call_options(budget=amount)


async def test_a_model_is_told_that_the_budget_is_used_up(open_world):
    def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("take", {"amount": 11})])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    async with open_world() as world:
        [a] = await spenders(world, "a")
        with call_options(budget=10):
            run = await Agent(FunctionModel(model), tools=tools(a, only=["take"])).run("go")
        assert run.output.startswith("BudgetExceeded: ")
        assert "budget" in run.output.removeprefix("BudgetExceeded")


@pytest.mark.one_loop
async def test_a_budget_binds_across_nodes_and_ends_with_its_domain(nats_server):
    def node():
        return Federation(transport=NatsTransport(nats_server.url, dead_after=30))

    late = Spender()
    async with node() as middle, node() as far:
        await (await middle.domain("middle")).spawn(Spender, "a")
        await (await far.domain("far")).spawn(lambda: late, "b", concurrency=100)
        async with node() as near:
            client = await near.domain("client")
            a, b = client.ref(Spender, "middle/a"), client.ref(Spender, "far/b")
            with call_options(budget=55):
                assert sum(await a.take_within(100, b, [10] * 20)) == 5
                await tell(b.take_later, 1)
        late.gate.set()
        await eventually(lambda: late.outcomes)
        assert late.outcomes == [False]


@dataclass
class Job:
    domain: str
    amounts: list[int]
    budget: int | None
    told: bool
    children: list["Job"] = field(default_factory=list)


DOMAINS = ["a", "b", "c", "d"]


def draw_job(chance, depth):
    children = [draw_job(chance, depth - 1) for _ in range(chance.randint(1, 3) if depth else 0)]
    amounts = [chance.randint(0, 30) for _ in range(chance.randint(0, 3))]
    budget = chance.choice([None, chance.randint(0, 120)])
    return Job(chance.choice(DOMAINS), amounts, budget, chance.random() < 0.3, children)


def run_tree(seed, faults):
    """Returns each budget's limit, and each spend with its outcome and the budgets around it."""
    chance, limits, spends = random.Random(seed), [], []

    class Worker(Actor):
        async def work(self, job: Job, around: list[int]) -> None:
            if job.budget is not None:
                around = [*around, len(limits)]
                limits.append(job.budget)
            with call_options(budget=job.budget):
                await asyncio.gather(
                    *(self._spend(amount, around) for amount in job.amounts),
                    *(self._hand_on(child, around) for child in job.children),
                )

        async def _spend(self, amount, around):
            spends.append((amount, await fits(spend(amount)), around))

        async def _hand_on(self, job, around):
            work = self.ref(Worker, f"{job.domain}/worker").work
            try:
                await (tell(work, job, around) if job.told else work(job, around))
            except UnknotError:
                assert faults.crashes

    async def scenario(federation):
        for name in DOMAINS:
            await (await federation.domain(name)).spawn(Worker, "worker", concurrency=100)
        client = await federation.domain("client")
        root = draw_job(chance, 3)
        root.budget = chance.randint(50, 400)
        await asyncio.gather(
            client.ref(Worker, f"{root.domain}/worker").work(root, []), return_exceptions=True
        )
        await asyncio.sleep(20)

    simulate(scenario, seed=seed, faults=faults)
    spent = [0] * len(limits)
    for amount, accepted, around in spends:
        for budget in around:
            spent[budget] += amount * accepted
    assert all(total <= limit for total, limit in zip(spent, limits, strict=True)), seed
    refused = [(amount, around) for amount, accepted, around in spends if not accepted]
    had_room = [
        amount
        for amount, around in refused
        if all(spent[budget] + amount <= limits[budget] for budget in around)
    ]
    return len(spends), len(refused), len(had_room)


def test_without_faults_only_a_spend_that_does_not_fit_is_refused():
    counts = [run_tree(seed, Faults(delay=(0.001, 0.05))) for seed in range(40)]
    spends, refused, had_room = map(sum, zip(*counts, strict=True))
    assert had_room == 0
    assert 300 < refused < spends - 300


def test_under_faults_no_budget_is_overspent():
    cut_off = 0
    for seed in range(40):
        chance = random.Random(seed)
        faults = Faults(
            delay=(0.001, 0.05),
            loss=0.1,
            duplicate=0.2,
            partitions=[Partition([chance.choice(DOMAINS)], chance.uniform(0.05, 0.3), 12)],
            crashes=[Crash(chance.choice(DOMAINS), chance.uniform(0.05, 0.3), restart_after=0.1)],
        )
        cut_off += run_tree(seed, faults)[2]
    assert cut_off > 0
