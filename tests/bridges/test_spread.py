"""The bridges in several workers, which are clients, in front of a spread domain."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
from a2a.types import GetTaskRequest, SubscribeToTaskRequest
from a2a.utils.errors import TaskNotFoundError
from starlette.applications import Starlette

from tests.bridges import test_a2a, test_mcp
from tests.bridges.outside import serving
from tests.bridges.test_a2a import result_of, skill
from tests.bridges.test_a2a_runs import ASKING, RAN, Writer, message, send, speaking, story
from tests.bridges.test_call_backs import now, outcome, outside
from tests.spread.cluster import Account, open_cluster, simulated_cluster
from unknot import (
    Actor,
    Admission,
    DeadlockError,
    DomainUnreachable,
    Federation,
    call_options,
    current_call,
)
from unknot.bridges import a2a, calling_out, from_thread, mcp, tools
from unknot.transport.nats import NatsTransport

KEYS = [str(number) for number in range(8)]
JOBS, LOG = {}, []


@pytest.fixture(autouse=True)
def _fresh():
    for each in (RAN, JOBS, LOG):
        each.clear()


class Buyer(Actor):
    def __init__(self, process: str = "") -> None:
        self.process = process

    @property
    def key(self):
        return self.address.rpartition("/")[2]

    async def work(self):
        return await JOBS["job"](self)

    async def describe(self) -> dict:
        call = current_call()
        has_deadline = call.remaining is not None
        return {"caller": call.caller, "hops": call.hops, "has_deadline": has_deadline}

    async def where(self) -> str:
        return self.process

    async def hold(self) -> None:
        try:
            await asyncio.sleep(100)
        finally:
            LOG.append("let go")


async def start(cluster, process, **hosting):
    async def setup(shop):
        await shop.host(lambda: Buyer(process), "buyer", **hosting)
        await shop.host(Writer, "writer")
        await shop.host(Account, "account")

    return await cluster.start(process, setup)


def buyer(client, key):
    return client.ref(Buyer, f"shop/buyer/{key}")


@asynccontextmanager
async def two_nodes_and_two_workers(server, folder):
    def federation(**settings):
        return Federation(transport=NatsTransport(server.url), **settings)

    nodes = partial(federation, store=folder / "shop.db")
    async with open_cluster(nodes, federation) as cluster, federation() as second:
        for process in "ab":
            await start(cluster, process)
        yield cluster, [cluster.web, await second.client("web")]


@pytest.mark.one_loop
async def test_a_task_on_a_run_is_joined_from_another_worker_after_its_node_has_left(
    nats_server, tmp_path
):
    async with (
        two_nodes_and_two_workers(nats_server, tmp_path) as (cluster, workers),
        AsyncExitStack() as stack,
    ):
        clients = []
        for worker in workers:
            agent = a2a.app(worker.ref(Writer, "shop/writer"), hosted=True, text="write")
            url = await stack.enter_async_context(serving(agent))
            clients.append(await stack.enter_async_context(speaking(url, streaming=True)))
        first, second = clients
        events = first.send_message(message("knots"))
        task = (await anext(events)).task
        assert await story(events) == ASKING
        await start(cluster, "c")
        for process in "ab":
            await cluster.stop(process)
        assert await story(second.subscribe(SubscribeToTaskRequest(id=task.id))) == ASKING
        answered = second.send_message(message("true", task=task.id))
        assert await story(answered) == [(3, "decided"), "KNOTS", "completed"]
        assert result_of(await first.get_task(GetTaskRequest(id=task.id))) == ["KNOTS"]
        assert RAN["draft"] == 1


@pytest.mark.one_loop
async def test_the_documented_worker_shares_conversations_and_keeps_other_tasks(
    nats_server, tmp_path, monkeypatch
):
    page = (Path(__file__).parents[2] / "docs/protocols.md").read_text(encoding="utf-8")
    program = re.search(r"### Several workers.*?```python\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.setenv("UNKNOT_NATS", nats_server.url)

    class Chat(Writer):
        async def say(self, text: str) -> str:
            return " ".join((await super().say(text))[1:])

    async def setup(shop):
        await shop.host(Chat, "chat")

    def worker() -> Starlette:
        exec(program, names := {"__name__": __name__})
        return names["app"]

    def federation(**settings):
        return Federation(transport=NatsTransport(nats_server.url), **settings)

    async with open_cluster(partial(federation, store=tmp_path / "db"), federation) as cluster:
        await cluster.start("a", setup, allow=["a2a"])
        async with (
            serving(worker()) as one,
            serving(worker()) as other,
            speaking(one) as first,
            speaking(other) as second,
        ):
            task = await send(first, "hello")
            assert result_of(await send(second, "again", context=task.context_id)) == [
                "hello again"
            ]
            assert result_of(await first.get_task(GetTaskRequest(id=task.id))) == ["hello"]
            with pytest.raises(TaskNotFoundError):
                await second.get_task(GetTaskRequest(id=task.id))


@pytest.mark.one_loop
@test_mcp.both_eras
async def test_an_mcp_client_is_served_by_workers_in_turn(nats_server, tmp_path, mode):
    async with (
        two_nodes_and_two_workers(nats_server, tmp_path) as (_, workers),
        AsyncExitStack() as stack,
    ):
        apps, turns = [], []
        for worker in workers:
            server = mcp.server(worker.ref(Account, "shop/account/ann"))
            apps.append(app := server.streamable_http_app(stateless_http=True))
            await stack.enter_async_context(app.router.lifespan_context(app))

        async def balance(scope, receive, send):
            if scope["type"] == "http":
                turns.append(len(turns) % 2)
                await apps[turns[-1]](scope, receive, send)

        async with serving(balance) as url, test_mcp.connect(url, mode) as client:
            for line in range(3):
                await test_mcp.result_of(client, "add", line=line)
            assert await test_mcp.result_of(client, "lines") == {"result": [0, 1, 2]}
        assert set(turns) == {0, 1}


@pytest.mark.one_loop
async def test_a_call_back_through_each_workers_bridge_joins_its_chain(nats_server, tmp_path):
    async with two_nodes_and_two_workers(nats_server, tmp_path) as (cluster, workers):
        for worker in workers:
            async with serving(a2a.app(buyer(worker, "other"))) as url:

                async def job(_, url=url):
                    async with (
                        calling_out("supplier") as headers,
                        test_a2a.connect(url, **headers) as client,
                    ):
                        return result_of(await send(client, skill("describe")))

                JOBS["job"] = job
                with call_options(timeout=30):
                    seen = await buyer(cluster.web, "ann").work()
                assert seen == [{"caller": "a2a", "hops": 3, "has_deadline": True}]


@pytest.mark.one_loop
async def test_a_delegations_key_holds_across_workers(nats_server, tmp_path):
    class Counting(Actor):
        async def run(self, text: str) -> str:
            LOG.append(text)
            return f"run {len(LOG)}"

    async def setup(shop):
        await shop.spawn(Counting, "executor", admission=Admission())

    def federation(**settings):
        return Federation(transport=NatsTransport(nats_server.url), **settings)

    async with (
        open_cluster(partial(federation, store=tmp_path / "db"), federation) as cluster,
        federation() as second,
    ):
        for process in "ab":
            await cluster.start(process, setup)
        await asyncio.sleep(0.6)
        for worker in (cluster.web, await second.client("web")):
            async with test_a2a.client_of(worker.ref(Counting, "shop/executor")) as client:
                task = await send(client, "job", sla={"deadline": 60, "key": "order 7"})
                assert result_of(task) == ["run 1"]


@pytest.mark.one_loop
async def test_tools_and_threads_call_from_a_client(nats_server, tmp_path):
    async with two_nodes_and_two_workers(nats_server, tmp_path) as (_, workers):
        for line, worker in enumerate(workers):
            offered = {t.__name__: t for t in tools(worker.ref(Account, "shop/account/ann"))}
            await offered["add"](line=line)
        assert await asyncio.to_thread(from_thread, offered["lines"]) == [0, 1]


@pytest.mark.virtual
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("arrives_at", ["a", "b", "a worker"])
async def test_a_call_back_joins_its_chain_wherever_it_arrives(arrives_at, reentrant):
    async def job(actor):
        async with calling_out("supplier", grace=0.1) as headers:
            back = await outcome(outside(headers, buyer(endpoint, actor.key).describe))
        return [actor.process, type(back).__name__ if isinstance(back, Exception) else back["hops"]]

    async with simulated_cluster() as cluster:
        for process in "ab":
            await start(cluster, process, reentrant=reentrant)
        await asyncio.sleep(1)
        endpoint, JOBS["job"], began = cluster.domains.get(arrives_at, cluster.web), job, now()
        seen = await asyncio.gather(*(buyer(cluster.web, key).work() for key in KEYS))
        expected = 3 if reentrant else DeadlockError.__name__
        assert set(map(tuple, seen)) == {("a", expected), ("b", expected)}
        assert now() - began < 1


@pytest.mark.virtual
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("arrives_at", ["b", "a worker"])
@pytest.mark.parametrize("to", ["itself", "another key"])
async def test_a_node_that_leaves_takes_the_call_backs_that_its_turns_wait_for(
    arrives_at, reentrant, to
):
    async def job(actor):
        key = actor.key if to == "itself" else f"other {actor.key}"
        async with calling_out("supplier", grace=0.1) as headers:
            await asyncio.sleep(3.5)  # past half of `shutdown`, when its partition is closed
            back = await outcome(outside(headers, buyer(endpoint, key).describe))
        return type(back).__name__ if isinstance(back, Exception) else back["hops"]

    async with simulated_cluster() as cluster:
        for process in "ab":
            await start(cluster, process, reentrant=reentrant)
        await asyncio.sleep(1)
        endpoint, JOBS["job"] = cluster.domains.get(arrives_at, cluster.web), job
        turns = asyncio.gather(*(buyer(cluster.web, key).work() for key in KEYS))
        await asyncio.sleep(0.1)
        await cluster.stop("a")
        is_knot = to == "itself" and not reentrant
        assert set(await turns) == {DeadlockError.__name__ if is_knot else 3}


@pytest.mark.virtual
async def test_a_call_back_is_cancelled_when_the_node_that_waits_is_lost():
    async def job(_):
        async with calling_out("supplier") as headers:
            JOBS["back"] = outside(headers, buyer(cluster.web, owned["b"]).hold)
            await asyncio.sleep(200)

    async with simulated_cluster() as cluster:
        for process in "ab":
            await start(cluster, process)
        await asyncio.sleep(1)
        owned, JOBS["job"] = {await buyer(cluster.web, key).where(): key for key in KEYS}, job
        turn = asyncio.create_task(outcome(buyer(cluster.web, owned["a"]).work()))
        await asyncio.sleep(1)
        await cluster.kill("a")
        assert type(await outcome(JOBS["back"])) is type(await turn) is DomainUnreachable
        await asyncio.sleep(1)
        assert LOG == ["let go"]
