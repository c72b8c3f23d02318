"""One seed of the campaign for spread domains: nodes come, go and fail under steady traffic.

Each node is a federation of its own, on the real NATS link over a bus in virtual time. The store
says who may write each key, and a random program with its oracle holds recovery to its promises.
"""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from tests.campaign.checker import Checker, Violation
from tests.campaign.interpreter import Performer, Run
from tests.campaign.oracle import Activity
from tests.campaign.processes import Connection, ProcessLoop, WatchedStore
from tests.campaign.programs import FEATURES, Generator
from tests.deploys.bus import Bus
from unknot import (
    ActorStopped,
    DeadlockError,
    DomainUnreachable,
    DurableActor,
    Federation,
    Recovery,
    StoreError,
    UnknotError,
    once,
    resumable,
    start,
    step,
)
from unknot.actors.api.support import kill
from unknot.actors.border.intake import Intake
from unknot.actors.durable.storage import DomainStorage
from unknot.actors.kernel import stamps
from unknot.core.shares import PARTITIONS, partition_of
from unknot.storage.simulated import SimulatedStore

DEAD_AFTER = 4.0
FAILOVER = DEAD_AFTER + 2
PAUSE = 0.2
"""The longest that a call with a short turn may take, unless its node has failed."""
KEYS = 24
MOVES = ("join", "leave", "deploy")
FAULTS = ("kill", "freeze", "cut from the store", "cut from the bus")
_FEATURES = [each for each in FEATURES if each not in ("lock", "hook")]  # both need one process


@dataclass
class Book:
    lines: tuple[int, ...] = ()


async def pause(seconds: float) -> None:
    await asyncio.sleep(seconds)


class Till(DurableActor[Book]):
    def __init__(self, world):
        self._world = world

    async def add(self, line: int, seconds: float = 0) -> None:
        self._world.ran_at[line].append(self._world.now())
        await asyncio.sleep(seconds)
        self.state.lines += (line,)

    async def lines(self) -> list[int]:
        return list(self.state.lines)

    async def later(self, address: str, line: int, after: float) -> None:
        self.schedule(self.ref(Till, address).add, after=after)(line)

    @resumable
    async def errand(self, address: str, line: int, after: float) -> None:
        await step("wait", pause, after)
        await step("add", self.ref(Till, address).add, line)

    async def meet(self, other: str, at: float) -> None:
        await asyncio.sleep(at - self._world.now())
        await self.ref(Till, other).lines()


class Node:
    def __init__(self, world):
        self.world, self.process = world, f"node-{len(world.nodes)}"
        self.store = Connection(world.store)
        self.federation = world.new_federation(self.process, self.store)
        self.name = self.domain = self.reason = None
        self.stop = asyncio.Event()
        world.nodes.append(self)
        world.checker.watch(self.federation)
        with world.loop.inside(self.process):
            self.task = asyncio.ensure_future(self._run())

    @property
    def serves(self):
        return self.domain is not None and not (self.stop.is_set() or self.task.done())

    def has_joined(self):
        if self.task.done():
            raise Violation("a join ends", self.reason or repr(self.task.exception()))
        return self.serves

    async def kill(self):
        self.world.bus.cut(self.process)
        self.store.away, self.store.patience = "it was killed", 0
        await kill(self.federation, self.domain)
        self.stop.set()

    async def _run(self):
        try:
            async with self.federation:
                domain = await self.federation.domain("shop", spread=True, setup=self._set_up)
                self.name, self.domain = domain.__unknot__.home.node, domain
                await self.stop.wait()
        except ValueError as displaced:
            self.reason = str(displaced)

    async def _set_up(self, domain):
        await asyncio.sleep(self.world.setup_seconds)
        await self.world.set_up(domain)


class World:
    def __init__(self, rng, size, event):
        self.rng, self.loop = rng, asyncio.get_running_loop()
        self.now = self.loop.time
        self.size = size or rng.choice((1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 8, 16, 32))
        self.is_gentle = event in MOVES if event else rng.random() < 0.45
        self.event = event
        self.bus = Bus(
            rng, rng.choice((0.0005, 0.003)), rng.choice((0, 0, 0, 0.03)), self.loop.inside
        )
        self.is_timed = not self.bus.loss
        # If the release of a pin is lost, the next knot there waits for the pin to lapse.
        self.shutdown = 40.0 if self.bus.loss else 5.0
        self.store = WatchedStore(seed=rng.random(), delay=(0.0005, 0.004))
        self.setup_seconds = rng.choice((0, 0, 0.05))
        self.generator = Generator(rng, ["shop", "shop", "bank"], 0.005, _FEATURES)
        self.program = Run(self.generator.program())
        self.nodes, self.jobs, self.counts = [], [], Counter()
        self.lines = itertools.count()
        self.ran_at = defaultdict(list)
        self.sure, self.unsure = defaultdict(list), defaultdict(set)
        """By address, the lines that it must have, and those that it may have."""
        self.due, self.sequences = {}, []
        self.failures = []
        """For each node that has failed: its partitions, when, and when it was back or gone."""
        self.slow_partitions, self.spared = set(), set()
        """Those with a long turn, and of them the ones whose node was back in time to finish it."""
        self.flowing = True

    def new_federation(self, process, store=None):
        transport = self.bus.transport(process, DEAD_AFTER)
        federation = Federation(transport=transport, store=store, shutdown=self.shutdown)
        federation.__unknot__.keys = stamps.random_keys(f"{process} {self.rng.random()}".encode())
        return federation

    async def set_up(self, domain):
        await domain.host(lambda: Till(self), "till")
        for spec in self.program.program.actors:
            if spec.address.startswith(f"{domain.name}/"):
                await domain.spawn(
                    lambda: Performer(self.program),
                    spec.address.partition("/")[2],
                    concurrency=spec.concurrency,
                    mailbox=spec.mailbox,
                    reentrant=spec.reentrant,
                )

    def serving(self):
        return [node for node in self.nodes if node.serves]

    def begin(self, job):
        self.jobs.append(asyncio.ensure_future(job))

    async def until(self, condition, seconds, promise):
        deadline = self.now() + seconds
        while not condition():
            for job in self.jobs:
                if job.done():
                    job.result()
            self.jobs = [job for job in self.jobs if not job.done()]
            if self.now() > deadline:
                raise Violation(promise, f"not after {seconds} s, at {self.now():.3f}")
            await asyncio.sleep(0.05)

    # Traffic.

    def till(self, address):
        return self.rng.choice(self.callers).ref(Till, address)

    def any_key(self):
        return f"shop/till/{self.rng.randrange(KEYS)}"

    def key_at(self, node, kind):
        """A key that nothing else uses, on that node if it has a share."""
        keys = (f"shop/till/{kind}-{next(self.lines)}" for _ in range(20 * len(self.nodes)))
        return next((key for key in keys if self.store.owner(key) == node.name), self.any_key())

    async def call(self, address, call, *, is_keyed=False, seconds=0.0):
        """Returns the error, if it is one that a failed node excuses."""
        began, owner, error = self.now(), self.store.owner(address), None
        self.counts["calls"] += 1
        try:
            await call
        except UnknotError as caught:
            error = caught
        took, partition = self.now() - began - seconds, partition_of(address)
        failed = [at for share, at, end in self.failures if partition in share and began < end]
        what = f"{address} on {owner} at {began:.3f} took {took:.3f} s: {error!r}"
        if error is not None and not failed:
            raise Violation("a move fails no call", what)
        if error is not None and is_keyed and self.is_timed and error.started is not False:
            self.counts["keyed calls in doubt"] += 1
        is_late = failed and self.now() - seconds > max(began, *failed) + FAILOVER
        if self.is_timed and is_late and partition not in self.spared:
            raise Violation("a failover ends", what)
        is_excused = failed or partition in self.slow_partitions
        if self.is_timed and took > PAUSE and not is_excused:
            raise Violation("no pause", what)
        return error

    async def add(self, ref, seconds=0.0):
        line, is_keyed = next(self.lines), self.rng.random() < 0.4
        add = once(ref.add, key=str(line)) if is_keyed else ref.add
        error = await self.call(ref.address, add(line, seconds), is_keyed=is_keyed, seconds=seconds)
        if error is None:
            self.sure[ref.address].append(line)
        elif error.started is not False:
            self.unsure[ref.address].add(line)
        elif self.ran_at[line]:
            raise Violation("honest started", f"line {line} ran: {error}")
        if not is_keyed and len(self.ran_at[line]) > 1:
            raise Violation("at most once", f"line {line} ran at {self.ran_at[line]}")
        return line

    async def add_in_order(self, ref):
        calls = []
        for _ in range(self.rng.choice((1, 1, 3))):
            calls.append(asyncio.ensure_future(self.add(ref)))
            await asyncio.sleep(0.001)
        self.sequences.append((ref.address, await asyncio.gather(*calls)))

    async def leave_for_later(self, payer):
        """Nobody calls the payer again, so its run or its scheduled call must go on by itself."""
        payee, line, after = self.any_key(), next(self.lines), self.rng.uniform(0, 1.5)
        ref, kind = self.till(payer), self.rng.choice(("runs", "scheduled calls"))
        begin = start(ref.errand, id="job") if kind == "runs" else once(ref.later, key="job")
        if await self.call(payer, begin(payee, line, after), is_keyed=True) is None:
            self.counts[kind] += 1
            self.sure[payee].append(line)
            self.due[line] = self.now(), after, kind, {partition_of(payer), partition_of(payee)}
        else:
            self.unsure[payee].add(line)

    async def keep_calling(self):
        while self.flowing:
            self.begin(self.add_in_order(self.till(self.any_key())))
            if self.rng.random() < 0.1:
                self.begin(self.leave_for_later(f"shop/till/payer-{next(self.lines)}"))
            await asyncio.sleep(self.rng.uniform(0, 0.25))

    async def keep_busy(self, ref):
        """With a turn that would outlast the failover."""
        self.slow_partitions.add(partition_of(ref.address))
        self.unsure[ref.address].add(line := next(self.lines))
        with suppress(UnknotError):
            await ref.add(line, FAILOVER + 1)

    async def tie_knot(self, one, other, after=0.3):
        """Returns how long it stood."""
        at = self.now() + after
        meetings = self.till(one).meet(other, at), self.till(other).meet(one, at)
        ends = await asyncio.gather(*meetings, return_exceptions=True)
        if sorted(type(end).__name__ for end in ends) != [DeadlockError.__name__, "NoneType"]:
            raise Violation("a knot has one victim", f"{one} and {other} at {at:.3f}: {ends}")
        return self.now() - at

    async def race_knot(self, node):
        one, other = self.key_at(node, "knot"), f"shop/till/knot-{next(self.lines)}"
        if "knot" not in one:
            return
        took = await self.tie_knot(one, other)
        self.counts["timed knots"] += 1
        # Each is a dozen packets and store reads, whose delays are drawn anew.
        if took > self.between_domains + 12 * self.bus.delay + 0.02:
            usual = f"{self.between_domains:.3f} s between domains"
            raise Violation("knots are as quick", f"{one}: {took:.3f} s, and {usual}")

    async def perform(self, after):
        await asyncio.sleep(after)
        requests = self.generator.program().requests
        self.program.clients.update(fresh := {Activity(None): each for each in requests})
        await asyncio.gather(
            *(
                self.program.quietly(script, client, self.rng.choice(self.callers))
                for client, (_, script) in fresh.items()
            )
        )

    # What happens to the nodes.

    async def join(self, count=1):
        new = [Node(self) for _ in range(count)]
        await self.until(lambda: all(map(Node.has_joined, new)), 10, "a join ends")

    async def leave(self, leaving):
        for node in leaving:
            node.stop.set()
        await self.until(
            lambda: all(node.task.done() for node in leaving), self.shutdown, "a leave ends"
        )

    async def settle(self):
        def is_even():
            shares = self.store.shares("shop")
            counts = Counter(map(shares.owner, range(PARTITIONS)))
            is_whole = counts.keys() == {node.name for node in self.serving()}
            return is_whole and max(counts.values()) - min(counts.values()) <= 1

        await self.until(is_even, self.shutdown + FAILOVER, "equal shares")

    async def disturb(self):
        rng, serving = self.rng, self.serving()
        event = self.event or rng.choice(MOVES if self.is_gentle else (*FAULTS, *FAULTS, *MOVES))
        if len(serving) == 1 and event != "deploy":
            event = "join"
        node = rng.choice(serving)
        self.counts[event if event in MOVES else "faults"] += 1
        for _ in range(2):
            self.begin(self.leave_for_later(self.key_at(node, "payer")))
            self.begin(self.perform(rng.uniform(0.1, 0.25)))
        if event in MOVES:
            if self.is_timed:
                self.begin(self.race_knot(node))
            if rng.random() < 0.25:
                slow = self.till(self.key_at(node, "slow"))
                self.slow_partitions.add(partition_of(slow.address))
                self.begin(self.add(slow, seconds=3))
        elif rng.random() < 0.3:
            self.begin(self.keep_busy(self.till(self.key_at(node, "slow"))))
        await asyncio.sleep(0.2)
        if event == "join":
            await self.join(rng.choice((1, 1, 3)) if len(serving) < 30 else 0)
        elif event == "leave":
            await self.leave({node, rng.choice(serving)} if len(serving) > 2 else [node])
        elif event == "deploy":
            at_once = 1 + len(serving) // 4
            for first in range(0, len(serving), at_once):
                await self.join(len(old := serving[first : first + at_once]))
                await self.leave(old)
        else:
            await self.fail(node, event)
        await self.settle()

    async def fail(self, node, fault):
        rng, seconds = self.rng, self.rng.choice((0.5, 2.9, 3.4, 5, 8))
        share = self.store.shares("shop").share_of(node.name)
        self.failures.append(failure := [share, self.now(), float("inf")])
        ref = self.till(self.key_at(node, "last"))
        self.begin(self.add(ref))  # it is often in the middle of its commit
        await asyncio.sleep(rng.uniform(0, 0.008))
        if fault == "kill":
            await node.kill()
            seconds = FAILOVER
        elif fault == "freeze":
            self.loop.freeze(node.process)
        elif fault == "cut from the store":
            node.store.away = fault
        else:
            self.bus.cut(node.process)
            if seconds < DEAD_AFTER:
                self.spared |= self.slow_partitions.intersection(share)
        await asyncio.sleep(seconds)
        if seconds >= FAILOVER:
            if self.store.shares("shop").share_of(node.name):
                raise Violation("a failover ends", f"{node.name} has a share after: {fault}")
            if self.is_timed and (error := await self.call(ref.address, ref.lines())):
                raise Violation("a failover ends", repr(error))
        if fault == "freeze":
            self.loop.thaw(node.process)
        elif fault == "cut from the store":
            node.store.away = None
        elif fault != "kill":
            self.bus.heal(node.process)
        await asyncio.sleep(1.5)
        failure[2] = self.now()
        if node.name not in self.store.shares("shop").nodes():
            await self.until(node.task.done, 30, "the old owner stops")

    # The whole.

    async def run(self):
        rng, recovery = self.rng, Recovery()
        lease = 2.5 * recovery.timeout
        async with self.new_federation("others", self.store) as others:
            self.checker = Checker(self.program, others, lease)
            self.callers = [await others.client("web"), await others.client("web")]
            for name in ("bank", "mill"):
                self.callers.append(await others.domain(name, setup=self.set_up))
            await self.join(self.size)
            await self.settle()
            if self.is_timed:
                self.between_domains = await self.tie_knot("bank/till/one", "mill/till/other")
            bound = lease + recovery.timeout + recovery.scan_interval
            progress = asyncio.ensure_future(
                self.checker.watch_progress(0, bound * (1 if self.is_gentle else 2))
            )
            try:
                with self.checker.watch_recoveries():
                    self.begin(self.keep_calling())
                    for _ in range(
                        rng.choice((1, 2, 3)) if self.size < 16 and not self.event else 1
                    ):
                        await self.disturb()
                    self.flowing = False
                    await self.until(lambda: not self.jobs, 60, "every call ends")
                    await self.until(self.has_done_all, 60, "nothing is lost")
                    await asyncio.sleep(lease + 1)
                if progress.done():
                    progress.result()
                await self.check()
            finally:
                for task in (progress, *self.jobs):
                    task.cancel()
                await asyncio.gather(progress, *self.jobs, return_exceptions=True)

    def has_done_all(self):
        return all(self.ran_at[line] for line in self.due)

    async def check(self):
        self.checker.check_safety()
        self.checker.check_no_residue()
        self.checker.check_nothing_is_due(())
        if self.is_gentle:
            self.checker.check_nobody_was_given_up()
            for error in self.program.errors:
                if isinstance(error, ActorStopped | DomainUnreachable | StoreError):
                    raise Violation("a move fails no call", repr(error))
        books = {}
        for address in sorted({*self.sure, *self.unsure}):
            lines = books[address] = await self.till(address).lines()
            if len(set(lines)) < len(lines):
                raise Violation("nothing is committed twice", f"{address} has {lines}")
            if sorted(set(lines) - self.unsure[address]) != sorted(self.sure[address]):
                raise Violation("nothing is lost", f"{address}: {lines}, {self.sure[address]}")
        for address, sent in self.sequences if self.is_gentle else ():
            if [line for line in books[address] if line in sent] != sent:
                raise Violation("in order", f"{address} has {books[address]}, not {sent}")
        for line, (began, after, kind, partitions) in self.due.items() if self.is_timed else ():
            ran_at = self.ran_at[line][0]
            if partitions & self.slow_partitions:  # it waits for that partition to move
                began += self.shutdown
            failed = [at for _, at, end in self.failures if at < ran_at and began < end]
            # A step that was cut off starts again, and a call that failed waits before its retry.
            if ran_at > max([began, *(at + FAILOVER for at in failed)]) + after + 1:
                raise Violation("work goes on", f"{kind}: {line} of {began:.3f} at {ran_at:.3f}")


def run_trial(seed, size=None, event=None):
    """Returns what happened, or raises `Violation`. The seed decides what is not given."""
    rng = random.Random(seed)
    problems = []

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, what: problems.append(what))
        world = World(rng, size, event)
        clock = SimpleNamespace(time_ns=lambda: round((1e9 + loop.time()) * 1e9))
        one_clock = mock.patch.object(stamps, "time", clock)
        with world.bus.in_place_of_nats(), one_clock:
            try:
                with _trespass_first(world.store):
                    await world.run()
            finally:
                for node in world.nodes:
                    loop.thaw(node.process)
                    node.store.away = None
                    node.stop.set()
                tasks = [node.task for node in world.nodes]
                ends = await asyncio.gather(*tasks, return_exceptions=True)
        problems.extend(end for end in ends if isinstance(end, Exception))
        return {"nodes": len(world.nodes), "victims": len(world.checker.victims), **world.counts}

    with asyncio.Runner(loop_factory=lambda: ProcessLoop(rng)) as runner:
        result = runner.get_loop().run_until_complete(main())
    if problems:
        raise Violation("no stray error", problems[0])
    return result


@contextmanager
def _trespass_first(store):
    """A second writer is the cause of whatever else went wrong."""
    try:
        yield
    finally:
        if store.trespasses:
            raise Violation("one writer", store.trespasses[0])


def _without_the_fence():
    """A commit lands though its node's lease has been revoked."""
    commit = SimulatedStore.commit

    def unfenced(self, lease, changes):
        return commit(self, SimpleNamespace(domain=lease.domain, epoch=None), changes)

    def check(self, lease):
        if lease.epoch is not None:
            check_epoch(self, lease)

    check_epoch = SimulatedStore._check_epoch
    return mock.patch.multiple(SimulatedStore, commit=unfenced, _check_epoch=check)


MUTATIONS = {
    "fence": _without_the_fence,
    "telling-shares": lambda: mock.patch.object(Intake, "tell"),
    "adoption": lambda: mock.patch.object(DomainStorage, "on_partitions_arrived"),
}
