"""Runs on a real Postgres, held from another federation over a real NATS server."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import pytest

from unknot import (
    DeadlockError,
    DurableActor,
    Federation,
    Run,
    RunCancelled,
    RunNotFound,
    emit,
    reader,
    receive,
    resumable,
    start,
    step,
)
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop
RAN = Counter()
GATES = {}


async def work(name: str) -> str:
    RAN[name] += 1
    await emit(name)
    if name in GATES:
        await GATES[name].wait()
    return name


@dataclass
class Case:
    count: int = 0


class Agent(DurableActor[Case]):
    @resumable
    async def research(self, topic: str) -> str:
        self.state.count += 1
        found = [await step(name, work, name) for name in ("plan", "search", "write")]
        return f"{topic}: {' '.join(found)}, {await receive('approve', str)}"

    @resumable
    async def consult(self, other: str) -> str:
        await receive("go", None)
        try:
            await step("ask", self.ref(Agent, other).bump)
        except DeadlockError:
            return "gave way"
        return "went on"

    async def bump(self) -> None:
        self.state.count += 1

    @reader
    async def count(self) -> int:
        return self.state.count


@pytest.fixture
def process(nats_server, postgres_server):
    """`async with process(name)`: a federation that serves agents there, once it has the name."""
    RAN.clear()
    GATES.clear()
    store = postgres_server.url(postgres_server.empty_database())

    async def setup(domain):
        await domain.host(Agent, "agent")

    @asynccontextmanager
    async def process(name, on_event=lambda event: None, standby=False):
        async with Federation(transport=NatsTransport(nats_server.url), store=store) as federation:
            federation.subscribe(on_event)
            yield await federation.domain(name, standby=standby, setup=setup)

    return process


@pytest.fixture
async def web(nats_server):
    async with Federation(transport=NatsTransport(nats_server.url)) as federation:
        yield await federation.domain("web")


@asynccontextmanager
async def deployable(process, name):
    """Yields a function that replaces the domain's owner with a standby."""
    stands_by, finished, retired = asyncio.Event(), asyncio.Event(), asyncio.Event()
    serving = asyncio.Event()

    def on_event(event):
        if event.kind == "domain.standby":
            stands_by.set()

    async def serve(until, **options):
        async with process(name, on_event, **options):
            serving.set()
            await until.wait()

    async def deploy():
        tasks.append(asyncio.create_task(serve(finished, standby=True)))
        await stands_by.wait()
        retired.set()
        await tasks[0]

    tasks = [asyncio.create_task(serve(retired))]
    try:
        await serving.wait()
        yield deploy
    finally:
        retired.set(), finished.set()
        await asyncio.gather(*tasks)


async def test_a_repeated_start_gives_the_same_run_which_no_other_domain_can_see(process, web):
    async with process("lab") as lab:
        agent = web.ref(Agent, "lab/agent/1")
        run, again = await asyncio.gather(*(start(agent.research, id="job")("knots") for _ in "12"))
        await again.signal("approve", "yes")
        assert await run.result() == "knots: plan search write, yes"
        status = await run.status()
        assert (status.state, [each.name for each in status.steps]) == ("done", list(RAN))
        assert (RAN.total(), await agent.count()) == (3, 1)
        with pytest.raises(RunNotFound):
            await Run(lab.ref(Agent, "lab/agent/1").research, "job").status()


async def test_a_follower_and_a_caller_go_on_through_a_deploy_in_mid_step(process, web):
    GATES["search"] = asyncio.Event()
    async with deployable(process, "lab") as deploy, asyncio.TaskGroup() as tasks:
        agent = web.ref(Agent, "lab/agent/1")
        run = await start(agent.research)("knots")
        result, feed = tasks.create_task(run.result()), run.follow()
        assert [await anext(feed), await anext(feed)] == [(1, "plan"), (2, "search")]
        deploying = tasks.create_task(deploy())
        asyncio.get_running_loop().call_later(0.3, GATES["search"].set)
        await deploying
        assert await anext(feed) == (3, "write")
        await run.signal("approve", "yes")
        assert [each async for each in feed] == []
        assert await result == "knots: plan search write, yes"
        assert (RAN, await agent.count()) == ({"plan": 1, "search": 1, "write": 1}, 1)


async def test_a_cancel_stops_an_open_step_and_rolls_the_state_back(process, web):
    GATES["plan"] = asyncio.Event()
    agent = web.ref(Agent, "lab/agent/1")
    async with process("lab"):
        run = await start(agent.research)("knots")
        async for _ in run.follow():
            await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
    async with process("lab"):
        assert ((await run.status()).state, await agent.count()) == ("cancelled", 0)
    assert RAN == {"plan": 1}


@pytest.mark.parametrize("deploys", [False, True])
async def test_a_knot_through_runs_in_two_domains_is_broken(process, web, deploys):
    east, west = (web.ref(Agent, f"{name}/agent/1") for name in ("east", "west"))
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(process("east"))
        deploy = await stack.enter_async_context(deployable(process, "west"))
        runs = [await start(east.consult)(west.address), await start(west.consult)(east.address)]
        if deploys:
            await deploy()
        await asyncio.gather(*(run.signal("go") for run in runs))
        assert sorted([await run.result() for run in runs]) == ["gave way", "went on"]
        assert await east.count() + await west.count() == 1
