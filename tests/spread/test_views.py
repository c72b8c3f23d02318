"""What snapshots, journals and OpenTelemetry say of a spread domain and its clients."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.spread.cluster import Book, simulated_cluster
from tests.tools.otel.agents import Recorder
from unknot import DurableActor, Federation, Recovery, resumable, sleep, start, step
from unknot.dashboard.journals import merge
from unknot.journal import Journal
from unknot.otel import instrument
from unknot.storage.simulated import SimulatedStore

pytestmark = pytest.mark.virtual


@asynccontextmanager
async def two_nodes(**settings):
    """`cluster.keys` has the keys that each process owns."""
    async with simulated_cluster(**settings) as cluster:
        for process in "ab":
            await cluster.start(process)
        await asyncio.sleep(2)
        owners = await cluster.owners(20)
        cluster.keys = {p: [str(k) for k, at in enumerate(owners) if at == p] for p in "ab"}
        yield cluster


def own_node(federation):
    (node,) = (each.node for each in federation.snapshot().nodes if each.here)
    return node


def tie(cluster, one, other):
    calls = cluster.account(one).pass_on([other], 0.1), cluster.account(other).pass_on([one], 0.1)
    return asyncio.gather(*calls, return_exceptions=True)


@asynccontextmanager
async def journals(cluster, folder):
    processes = cluster.federations | {"web": cluster.outside}
    async with AsyncExitStack() as stack:
        for name, federation in processes.items():
            await stack.enter_async_context(Journal(federation, folder / name))
        yield [folder / name for name in processes]


async def test_a_snapshot_has_every_node_and_says_which_is_its_own():
    async with two_nodes() as cluster:
        a, b = (each.snapshot().nodes for each in cluster.federations.values())
        assert [(n.domain, n.state, n.partitions) for n in a] == [("shop", "ready", 128)] * 2
        assert [(n.node, n.here) for n in a] == [(n.node, not n.here) for n in b]
        assert cluster.outside.snapshot().nodes == []
        await cluster.stop("a")
        await asyncio.sleep(1)
        (left,) = cluster.federations["b"].snapshot().nodes
        assert (left.partitions, left.here, left.version > b[0].version) == (256, True, True)


async def test_a_call_within_a_node_is_shown_and_drained_once():
    async with two_nodes() as cluster:
        federation, (one, other, *_), events = cluster.federations["a"], cluster.keys["a"], []
        federation.subscribe(events.append)
        calls = cluster.account(other).add(1, 60), cluster.account(one).pass_on([other], 0.1)
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(1)
        snapshot = federation.snapshot()
        assert sorted((w.caller, w.method, w.state) for w in snapshot.waits) == [
            (f"shop/account/{one}", "pass_on", "queued"),
            ("web", "add", "running"),
            ("web", "pass_on", "running"),
        ]
        assert snapshot.counters.queued == 1
        await federation.drain()
        await outcomes
        assert [each.calls for each in events if each.kind == "operator.drained"] == [3]


async def test_a_call_that_waits_for_its_partition_to_move_is_shown_as_held():
    async with simulated_cluster(shutdown=10) as cluster:
        await cluster.start("a")
        long = asyncio.gather(*(cluster.account(key).add(1, 8) for key in range(20)))
        await asyncio.sleep(0.1)
        await cluster.start("b")
        await asyncio.sleep(6)
        late = asyncio.ensure_future(cluster.owners(20))
        await asyncio.sleep(0.5)
        waits = cluster.federations["a"].snapshot().waits
        held = [each.callee for each in waits if each.state == "held"]
        await long
        moved = [f"shop/account/{key}" for key, at in enumerate(await late) if at == "b"]
        assert sorted(held) == sorted(moved) != []


async def test_a_stall_behind_a_call_within_a_node_names_the_turn_that_is_its_cause():
    async with two_nodes() as cluster:
        one, other, *_ = cluster.keys["a"]
        calls = [cluster.account(other).add(1, 100), cluster.account(one).pass_on([other], 0.1)]
        outcomes = asyncio.gather(*calls)
        await asyncio.sleep(90)
        stuck = cluster.federations["a"].snapshot().stuck
        assert [(each.address, each.queued) for each in stuck] == [(f"shop/account/{other}", 1)]
        await outcomes


async def test_merged_journals_draw_a_knot_between_nodes_whole(tmp_path):
    async with two_nodes(recovery=Recovery("detect")) as cluster:
        keys = cluster.keys["a"][0], cluster.keys["b"][0]
        async with journals(cluster, tmp_path) as paths:
            for key in keys:
                await cluster.account(key).later(key, 1, after=3600)
            outcomes = tie(cluster, *keys)
            await asyncio.sleep(8)
        node = own_node(cluster.federations["a"])
        whole, alone = (merge(each).runs[0].moments[-1] for each in (paths, paths[:1]))
        await cluster.federations["a"].abort(whole.standing[0].calls[0].call_id)
        await outcomes

    one, other = (f"shop/account/{key}" for key in keys)
    circle = {(one, other), (other, one)}
    (knot,) = whole.standing
    assert {(c.caller, c.callee) for c in knot.calls if c.state == "queued"} == circle
    assert {(link.source, link.target) for link in whole.graph.links} == circle
    assert (len(knot.calls), whole.graph.domains, whole.caveats) == (2, ["shop", "web"], [])
    assert [each.here for each in whole.nodes] == [True, True]
    (kind,) = (row for row in whole.table if row.active is not None)
    assert (kind.active, kind.running, kind.queued, kind.pending) == (20, 2, 2, 2)
    assert [each.node for each in alone.nodes if each.here] == [node]
    assert alone.caveats[0].startswith(f"This is the view of {node}.")


async def test_merged_journals_count_each_turn_and_each_broken_knot_once(tmp_path):
    async with two_nodes() as cluster:
        (one, near, *_), (far, *_) = cluster.keys.values()
        async with journals(cluster, tmp_path) as paths:
            await tie(cluster, one, near)
            await tie(cluster, one, far)
            await asyncio.sleep(2)
    (run,) = merge(paths).runs
    last = run.moments[-1]
    assert (len(run.tickets), last.broken, last.completed, last.knots) == (2, 2, 6, 0)
    seen_by = {each.domain for each in run.events if each.kind == "deadlock.broken"}
    assert set() < seen_by <= {each.node for each in last.nodes}
    assert {name for moment in run.moments for name in moment.graph.domains} == {"shop", "web"}


async def test_each_call_is_traced_and_measured_once_under_its_domains_name():
    recorder, reader = Recorder(), InMemoryMetricReader()
    providers = {"tracer_provider": recorder.provider, "meter_provider": MeterProvider([reader])}
    async with two_nodes() as cluster:
        (one, near, *_), (far, *_) = cluster.keys.values()
        for federation in (*cluster.federations.values(), cluster.outside):
            instrument(federation, **providers)
        await cluster.account(one).pass_on([near, far])
        hops = ["call pass_on", "Account.pass_on"] * 3
        await asyncio.sleep(1.5)
        assert recorder.path_to(recorder.named("Account.pass_on")[0]) == hops
        assert sorted(span.name for span in recorder.named()) == sorted(hops)
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = {
            metric.name: {p.attributes["domain"]: p.value for p in metric.data.data_points}
            for metric in scope.metrics
        }
        assert points["unknot.turns.completed"] == {"shop": 3}
        assert points["unknot.actors"] == {"shop": 21}
        for other in (near, far):
            await tie(cluster, one, other)
        broken = [recorder.path_to(span) for span in recorder.named("deadlock.broken")]
        assert broken == [[*hops[:3], "deadlock.broken"]] * 2


class Job(DurableActor[Book]):
    @resumable
    async def child(self, hangs: bool) -> None:
        await (step("hang", asyncio.sleep, 200) if hangs else sleep(200))
        await step("last", asyncio.sleep, 10)

    @resumable
    async def parent(self, how: str, hangs: bool) -> None:
        child = self.ref(Job, "shop/job/child").child

        async def follow() -> None:
            await (await start(child)(hangs)).result()

        await (step("child", child, hangs) if how == "calls" else step("child", follow))
        await step("last", asyncio.sleep, 10)


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("how", ["calls", "follows"])
@pytest.mark.parametrize("hangs", [False, True])
async def test_a_run_is_stuck_only_while_a_step_of_its_own_is_long(spread, how, hangs):
    async with Federation(store=SimulatedStore()) as federation:

        async def setup(shop):
            await shop.host(Job, "job")

        shop = await federation.domain("shop", spread=spread, setup=setup)
        parent = asyncio.ensure_future(shop.ref(Job, "shop/job/parent").parent(how, hangs))
        seen = []
        for pause in (190, 15, 10):  # then into the child's last step, and then the parent's
            await asyncio.sleep(pause)
            seen.append([each.address for each in federation.snapshot().stuck])
        assert seen == [["shop/job/child"] * hangs] * 2 + [[]]
        assert not parent.done()
        await parent
