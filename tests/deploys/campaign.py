"""One seed of the campaign for standbys: deploys, kills and cuts, under traffic with knots in it.

Each process is a federation of its own. What ran, where and when is written down by the actors,
and the promises are checked against that record alone.
"""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.campaign.checker import Violation
from tests.campaign.processes import Connection
from tests.deploys.bus import Bus
from unknot import Actor, DeadlockError, DurableActor, Federation, Recovery, UnknotError, once, tell
from unknot.actors.api.support import domains_of, kill
from unknot.storage.simulated import SimulatedStore
from unknot.testing.loop import SeededLoop

DEAD_AFTER = 4.0
SLOW = 0.6
"""A slow turn's share of `shutdown`. Its partition is closed while it runs."""


class Worker(Actor):
    def __init__(self, world, process):
        self._world, self._process = world, process

    async def run(self, number: int) -> None:
        world = self._world
        seconds, onward = world.scripts[number]
        world.note_run(self._process, self.address, number)
        await asyncio.sleep(seconds)
        if onward is not None:
            await world.call(self.domain, *onward)
        world.note_work(self._process)


@dataclass
class Ledger:
    entries: tuple[int, ...] = ()


class Account(DurableActor[Ledger]):
    async def enter(self, number: int) -> None:
        self.state.entries += (number,)

    async def pay(self, payee: str, number: int) -> None:
        self.schedule(self.domain.ref(Account, payee).enter)(number)

    async def entries(self) -> list[int]:
        return list(self.state.entries)


class Process:
    def __init__(self, world, domain):
        self.world, self.domain = world, domain
        self.name = f"{domain}-{len(world.processes)}"
        self.serving_since = self.reason = None
        self.stands_by = self.killed = False
        self.stop = asyncio.Event()
        self.store = Connection(world.stores[domain])
        self.federation = Federation(
            transport=world.bus.transport(self.name, DEAD_AFTER),
            recovery=world.recovery,
            shutdown=world.shutdown,
            store=self.store,
        )
        self.federation.subscribe(self._on_event)
        self.task = asyncio.ensure_future(self._run())

    @property
    def serves(self):
        return self.serving_since is not None and not self.task.done() and not self.killed

    async def kill(self):
        self.world.bus.cut(self.name)
        self.killed = True
        for domain in domains_of(self.federation).values():
            await kill(self.federation, domain)
        self.stop.set()

    def _on_event(self, event):
        self.stands_by |= event.kind == "domain.standby"

    async def _run(self):
        try:
            async with self.federation:
                await self.federation.domain(self.domain, standby=True, setup=self._set_up)
                self.serving_since = self.world.now()
                await self.stop.wait()
        except ValueError as displaced:
            self.reason = str(displaced)

    async def _set_up(self, domain):
        await asyncio.sleep(self.world.setup_seconds)
        for name, concurrency in (("one", 1), ("two", 1), ("pool", 2)):
            make = lambda: Worker(self.world, self)  # noqa: E731
            await domain.spawn(make, name, concurrency=concurrency, mailbox=self.world.mailbox)
        if self.world.has_accounts:
            await domain.spawn(Account, "account")


class World:
    def __init__(self, rng):
        self.rng = rng
        self.domains = ["alpha", "beta", "gamma"][: rng.choice((2, 3))]
        self.bus = Bus(rng, rng.choice((0.0005, 0.005)), rng.choice((0, 0, 0.05)))
        # If the release of a pin is lost, the next knot there waits for the pin to lapse.
        self.shutdown = 40.0 if self.bus.loss else 10.0
        self.recovery = Recovery(rng.choice(("ticketed", "ticketed", "coordinated")))
        self.has_accounts = rng.random() < 0.4
        self.stores = {name: SimulatedStore(delay=(0, 0.004)) for name in self.domains}
        self.setup_seconds = rng.choice((0, 0.05, 0.5))
        self.mailbox = rng.choice((2, 100))
        self.only_deploys = rng.random() < 0.6
        self.processes, self.scripts = [], []
        self.runs, self.errors = Counter(), {}
        self.batches, self.started_at = [], {}
        self.paid = defaultdict(list)
        self.broken = None
        self.flowing = True
        self._moments = itertools.count()
        self._latest_worker = {}

    def now(self):
        return asyncio.get_running_loop().time()

    # The record.

    def note_run(self, process, address, number):
        self.runs[number] += 1
        self.started_at[number] = next(self._moments)
        self.note_work(process)

    def note_work(self, process):
        latest = self._latest_worker.get(process.domain, process)
        self._latest_worker[process.domain] = process
        if self.only_deploys and latest is not process and not latest.stop.is_set():
            self.broken = Violation("one owner", f"{latest.name} and {process.name} both worked")

    async def call(self, domain, address, number, told=False):
        run = domain.ref(Worker, address).run
        try:
            await (tell(run, number) if told else run(number))
        except UnknotError as error:
            self.errors[number] = error

    # Traffic.

    def new_call(self, depth, address=None, slow=0.0):
        rng = self.rng
        address = address or f"{rng.choice(self.domains)}/{rng.choice(('one', 'two', 'pool'))}"
        onward = self.new_call(depth - 1) if depth and rng.random() < 0.7 else None
        self.scripts.append((slow or rng.choice((0, 0.01, 0.04)), onward))
        return address, len(self.scripts) - 1

    async def keep_calling(self, client):
        while self.flowing:
            address, first = self.new_call(self.rng.choice((0, 1, 3)))
            batch = [first] + [self.new_call(1, address)[1] for _ in range(self.rng.randrange(3))]
            self.batches.append(batch)
            calls = []
            for (
                number
            ) in batch:  # one task after another, since the loop may wake them out of order
                told = self.rng.random() < 0.2
                calls.append(asyncio.ensure_future(self.call(client, address, number, told)))
                await asyncio.sleep(1e-6)
            await asyncio.gather(*calls)
            await asyncio.sleep(self.rng.uniform(0, 0.3))

    async def keep_paying(self, client):
        for number in itertools.count():
            if not (self.flowing and self.has_accounts):
                return
            payer, payee = (f"{self.rng.choice(self.domains)}/account" for _ in range(2))
            try:
                await once(client.ref(Account, payer).pay, key=str(number))(payee, number)
            except UnknotError as error:
                self.broken = Violation("once completes", repr(error))
            self.paid[payee].append(number)
            await asyncio.sleep(self.rng.uniform(0, 0.4))

    # Faults.

    def owners(self, domain):
        return [each for each in self.processes if each.domain == domain and each.serves]

    async def until(self, condition, seconds, promise):
        deadline = self.now() + seconds
        while not condition():
            if self.now() > deadline:
                raise Violation(promise, f"not after {seconds} s, at {self.now():.3f}")
            await asyncio.sleep(0.05)

    async def add_process(self, domain):
        self.processes.append(process := Process(self, domain))
        await self.until(lambda: process.stands_by or process.serves, 10, "it stands by")

    async def replace_owner(self, domain, client):
        rng = self.rng
        for _ in range(rng.choice((1, 1, 2))):
            await self.add_process(domain)
        await asyncio.sleep(rng.uniform(0, 0.5))
        (owner,) = self.owners(domain)
        fault = "deploy" if self.only_deploys else rng.choice(("deploy", "kill", "cut"))
        has_successor = lambda: set(self.owners(domain)) - {owner}  # noqa: E731
        if fault == "deploy":
            slow = self.new_call(
                1, f"{domain}/pool", slow=rng.choice((0.01, 0.01, SLOW * self.shutdown))
            )
            calling = asyncio.ensure_future(self.call(client, *slow))
            await asyncio.sleep(0.05)
            owner.stop.set()
            await self.until(owner.task.done, self.shutdown - 0.5, "a handover ends")
            await self.until(has_successor, 2 + self.setup_seconds, "a handover ends")
            await calling
            return
        if fault == "kill":
            await owner.kill()
        else:
            self.bus.cut(owner.name)
            # If the store cannot tell it that it has been replaced, its successor's claim must.
            owner.store.away = rng.choice((None, "it is cut off"))
        await self.until(has_successor, DEAD_AFTER + 2 + self.setup_seconds, "a failover ends")
        if fault == "cut":
            await asyncio.sleep(rng.uniform(0, 2))
            self.bus.heal(owner.name)
            await self.until(lambda: owner.reason, 30, "the old owner stops")

    async def run(self):
        for domain in self.domains:
            await asyncio.gather(
                *(self.add_process(domain) for _ in range(self.rng.choice((1, 2))))
            )
            await self.until(lambda: self.owners(domain), 10, "a standby wins")  # noqa: B023
        transport = self.bus.transport("client", DEAD_AFTER)
        async with Federation(transport=transport, recovery=self.recovery) as federation:
            client = await federation.domain("client")
            callers = [self.keep_calling(client) for _ in range(self.rng.choice((2, 5)))]
            calling = asyncio.gather(*callers, self.keep_paying(client))
            try:
                for _ in range(self.rng.choice((1, 2))):
                    at_once = self.rng.sample(self.domains, self.rng.choice((1, 1, 2)))
                    await asyncio.gather(*(self.replace_owner(name, client) for name in at_once))
                self.flowing = False
                await self.until(calling.done, 60, "every call ends")
                calling.result()
                await asyncio.sleep(1 if self.only_deploys else 20)
                await self.check(client)
            finally:
                calling.cancel()
                await asyncio.gather(calling, return_exceptions=True)

    async def check(self, client):
        if self.broken:
            raise self.broken
        for domain in self.domains:
            if len(owners := self.owners(domain)) != 1:
                raise Violation("one owner", f"{domain} has {len(owners)}")
        for number, count in self.runs.items():
            if count > 1:
                raise Violation("at most once", f"call {number} ran {count} times")
        for number, error in self.errors.items():
            if error.started is False and self.runs[number]:
                raise Violation("honest started", f"call {number} ran: {error}")
            if self.only_deploys and not isinstance(error, DeadlockError):
                raise Violation("a deploy fails no call", repr(error))
        for batch in self.batches if self.only_deploys else ():
            starts = [self.started_at.get(each) for each in batch if each not in self.errors]
            if None in starts:
                raise Violation("a deploy loses no call", f"of {batch}")
            if starts != sorted(starts):
                raise Violation("in order", f"calls {batch} started at {starts}")
        for payee, numbers in self.paid.items():
            if sorted(entries := await client.ref(Account, payee).entries()) != numbers:
                raise Violation("exactly once", f"{payee} has {entries}, not {numbers}")


def run_trial(seed):
    """Returns what happened, or raises `Violation`."""
    rng = random.Random(seed)
    problems = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, what: problems.append(what))
        world = World(rng)
        with world.bus.in_place_of_nats():
            try:
                await world.run()
            finally:
                tasks = [process.task for process in world.processes]
                for task in tasks:
                    task.cancel()
                ends = await asyncio.gather(*tasks, return_exceptions=True)
        problems.extend(end for end in ends if isinstance(end, Exception))
        victims = sum(isinstance(error, DeadlockError) for error in world.errors.values())
        takeovers = sum(each.serving_since is not None for each in world.processes)
        return {
            "calls": len(world.scripts),
            "victims": victims,
            "takeovers": takeovers - len(world.domains),
        }

    with asyncio.Runner(loop_factory=lambda: SeededLoop(rng)) as runner:
        result = runner.get_loop().run_until_complete(main())
    if problems:
        raise Violation("no stray error", problems[0])
    return result
