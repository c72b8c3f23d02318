"""Faults of a spread domain's real processes, under traffic with knots, runs and scheduled calls.

Each scenario starts and ends with the same number of nodes of `shop`, so they can follow one
another in any order. The domain `bank` is an ordinary one, in a process that no fault touches.
"""

import asyncio
import itertools
import random
import signal
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from tests.deploys.scenarios import start_behind_relays
from tests.support.fleet import Fleet, Ledger, Worker, traffic
from unknot import DeadlockError, DomainUnreachable, once, start

KEYS = [f"shop/ledger/{number}" for number in range(24)]
IDLE_KEYS = [f"shop/ledger/idle{number}" for number in range(24)]
"""The traffic never calls these."""
PLANNERS = [f"shop/ledger/planner{number}" for number in range(12)]
WORKERS = ["shop/one", "shop/two", *(f"shop/worker/{number}" for number in range(14))]
CENSUS = [f"shop/ledger/census{number}" for number in range(96)]


@dataclass
class Seen:
    """What the callers saw during one scenario. Times are in seconds."""

    calls: int = 0
    errors: list = field(default_factory=list)
    """Of calls without `once`, less the victims of knots."""
    knots: list = field(default_factory=list)
    """How long each took to break, from when it was tied."""
    served_after: float = 0.0
    """From the fault, until other nodes had answered for all of the lost node's keys."""
    others_waited: float = 0.0
    """The slowest call to a key that did not move."""

    def __str__(self):
        knots = sorted(self.knots)
        served = f"its keys served after {self.served_after:.1f} s, " if self.served_after else ""
        return (
            f"{served}{len(self.errors)} of {self.calls} calls failed, other keys waited at most "
            f"{self.others_waited:.2f} s, {len(knots)} knots broken in "
            f"{knots[len(knots) // 2]:.2f} s (median) and {knots[-1]:.2f} s (longest)"
        )


class Site:
    def __init__(self, fleet, nats_server, postgres_server, stack):
        self.fleet, self.nats_server, self.postgres_server = fleet, nats_server, postgres_server
        self.nodes = []
        self._stack = stack
        self._lines = defaultdict(dict)
        """For each ledger, the place that each number was said to have."""
        self._owed = defaultdict(list)
        """For each ledger, the numbers that runs and scheduled calls must bring to it."""
        self._numbers = itertools.count(-1, -1)

    def ledger(self, address):
        return self.fleet.client.ref(Ledger, address)

    async def add_node(self):
        servers = self.nats_server, self.postgres_server
        node = await start_behind_relays(self.fleet, self._stack, *servers, spread=True)
        self.nodes.append(node)
        await self.until_shared()

    async def remove_node(self, node):
        self.nodes.remove(node)
        node.signal(signal.SIGTERM)
        assert await node.ended() == 0, node.said

    async def owners(self, addresses):
        pids = await asyncio.gather(*(self.ledger(each).where() for each in addresses))
        return dict(zip(addresses, pids, strict=True))

    async def until_shared(self):
        """Each node has at least half of an equal share."""
        async with asyncio.timeout(60):
            while True:
                counts = Counter((await self.owners(CENSUS)).values())
                if all(2 * len(self.nodes) * counts[n.pid] >= len(CENSUS) for n in self.nodes):
                    return
                await asyncio.sleep(0.2)

    async def give_work(self, key, to, seconds):
        """A run and a scheduled call, which each bring a number to the ledger `to`."""
        ledger, first, second = self.ledger(key), next(self._numbers), next(self._numbers)
        await start(ledger.errand, id=str(first))(to, first, seconds)
        await once(ledger.post, key=str(second))(to, second, seconds)
        self._owed[to] += first, second

    @asynccontextmanager
    async def under_traffic(self):
        seen, slowest, pids = Seen(), defaultdict(float), defaultdict(set)
        free = list(KEYS)

        async def write(number):
            key, began = free.pop(0), monotonic()
            try:
                place, pid = await once(self.ledger(key).add, key=str(number))(number)
            finally:
                free.append(key)
            self._lines[key][number] = place
            slowest[key] = max(slowest[key], monotonic() - began)
            pids[key].add(pid)

        async def plan(number):
            await self.give_work(random.choice(PLANNERS), random.choice(KEYS), 0.05)

        async def tie(number):
            pair, began = random.sample(WORKERS, 2), monotonic() + 0.05
            calls = (
                self.fleet.client.ref(Worker, first).run(next(self._numbers), 0.05, [second])
                for first, second in (pair, reversed(pair))
            )
            ends = await asyncio.gather(*calls, return_exceptions=True)
            victims = [end for end in ends if isinstance(end, DeadlockError)]
            assert len(victims) <= 1, victims
            seen.knots += [monotonic() - began] * len(victims)
            seen.errors += [e for e in ends if isinstance(e, Exception) and e not in victims]

        before = await self.owners(KEYS)
        async with AsyncExitStack() as stack:
            flows = [
                await stack.enter_async_context(traffic(call, callers, gap))
                for call, callers, gap in ((write, len(KEYS), 0.2), (plan, 1, 0.1), (tie, 1, 0.02))
            ]
            yield seen
            for flow in flows:
                await flow.flows(3)
        assert [flow.failed for flow in flows] == [{}, {}, {}], [flow.failed for flow in flows]
        assert self.fleet.ran_twice() == []
        assert seen.knots
        after, live = await self.owners(KEYS), {node.pid for node in self.nodes}
        stayed = [key for key in KEYS if {before[key], after[key]} == pids[key] & live]
        stayed = [key for key in stayed if len(pids[key]) == 1]
        seen.others_waited = max((slowest[key] for key in stayed), default=0.0)
        seen.calls = sum(len(flow.answered) for flow in flows)
        for key in KEYS:
            await self.check(key)

    async def check(self, key):
        """Each line is there once, and where its reply said. Two writers would clash."""
        expected = sorted([*self._lines[key], *self._owed[key]])
        async with asyncio.timeout(30):
            while len(lines := await self.ledger(key).read()) < len(expected):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        assert sorted(lines) == expected, key
        assert all(lines[place] == number for number, place in self._lines[key].items()), key

    async def lose_node(self, cause):
        """`cause(node)` is the fault. Returns the node, and what was seen."""
        node = random.choice(self.nodes)
        owners = await self.owners(KEYS + IDLE_KEYS)
        its_keys, idle = ([k for k in keys if owners[k] == node.pid] for keys in (KEYS, IDLE_KEYS))
        async with self.under_traffic() as seen:
            await asyncio.gather(*(self.give_work(key, "bank/ledger/all", 1.0) for key in idle))
            self.nodes.remove(node)
            began = monotonic()
            cause(node)
            await asyncio.gather(*(self._until_served(key, apart_from=node) for key in its_keys))
            seen.served_after = monotonic() - began
            await self.check("bank/ledger/all")
        assert {type(error) for error in seen.errors} <= {DomainUnreachable}, seen.errors
        return node, seen

    async def _until_served(self, key, apart_from):
        async with asyncio.timeout(60):
            while True:
                number = next(self._numbers)
                place, pid = await once(self.ledger(key).add, key=str(number))(number)
                self._lines[key][number] = place
                if pid != apart_from.pid:
                    return


@asynccontextmanager
async def site(folder, nats_server, postgres_server=None, *, nodes=3, dead_after=4.0):
    store = postgres_server.url(postgres_server.empty_database()) if postgres_server else ""
    async with (
        AsyncExitStack() as relays,
        Fleet(folder, nats_server.url, store, dead_after, shutdown=16) as fleet,
    ):
        made = Site(fleet, nats_server, postgres_server, relays)
        try:
            await asyncio.gather(fleet.start("bank"), *(made.add_node() for _ in range(nodes)))
            yield made
        except Exception as error:
            for process in fleet.processes:
                error.add_note(f"process {process.pid} said:\n{process.said[-2000:]}")
            raise


@asynccontextmanager
async def _failing_no_call(site):
    async with site.under_traffic() as seen:
        yield seen
    assert seen.errors == [], seen.errors


async def join_and_leave(site):
    async with _failing_no_call(site) as seen:
        await site.add_node()
        await site.remove_node(random.choice(site.nodes))
    return seen


async def replace_all(site):
    async with _failing_no_call(site) as seen:
        for old in list(site.nodes):
            await site.add_node()
            await site.remove_node(old)
    return seen


async def kill(site):
    _, seen = await site.lose_node(lambda node: node.signal(signal.SIGKILL))
    await site.add_node()
    return seen


async def freeze(site):
    node, seen = await site.lose_node(lambda node: node.signal(signal.SIGSTOP))
    await _wake(site, node, lambda: node.signal(signal.SIGCONT))
    return seen


async def cut_from_the_store(site):
    node, seen = await site.lose_node(lambda node: node.to_store.stall())
    await _wake(site, node, node.to_store.resume)
    return seen


async def cut_from_nats(site):
    """The node gives its keys away, and takes a share again when it is back."""
    node, seen = await site.lose_node(lambda node: node.to_nats.stall())
    async with _failing_no_call(site):
        node.to_nats.resume()
        site.nodes.append(node)
        await site.until_shared()
    return seen


async def restart_the_store(site, seconds=0.0):
    """No node is given up, and no call fails."""
    async with _failing_no_call(site) as seen:
        await asyncio.to_thread(site.postgres_server.stop)
        try:
            await asyncio.sleep(seconds)
        finally:
            await asyncio.to_thread(site.postgres_server.start)
        await site.until_shared()
    assert all(node.serves for node in site.nodes)
    return seen


async def _wake(site, node, wake):
    """The node comes back. It must stop, say why, and disturb no call."""
    async with _failing_no_call(site):
        wake()
        assert await node.ended() == 2, node.said
    assert "taken" in node.said.splitlines()[-1], node.said
    await site.add_node()
