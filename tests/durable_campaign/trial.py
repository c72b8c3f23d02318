"""One seed: random work on durable, on-demand actors under random faults, judged by the model."""

import asyncio
import contextlib
import itertools
import math
import random
from collections import Counter
from unittest import mock

from tests.durable_campaign import model
from tests.durable_campaign.app import Desk
from tests.durable_campaign.plans import LEASE, PACE, RELEASES, Request, Upset, random_plan
from tests.durable_campaign.processes import Process
from tests.durable_campaign.world import Outcome, World
from unknot import (
    SLA,
    DeadlockError,
    Evictable,
    Evicted,
    StoreError,
    UnknotError,
    call_options,
    delegate,
    once,
    stop,
    tell,
)
from unknot.actors.durable import storage
from unknot.actors.durable.scheduled import payload_of
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Faults
from unknot.testing.loop import SeededLoop
from unknot.testing.network import SimulatedNetwork
from unknot.values import to_json

LIMIT = 12 * 3600


def run_trial(seed):
    """Returns what happened, or raises `Violation`."""
    rng = random.Random(seed)
    plan = random_plan(rng)
    # A short lease saves simulating the seconds in which a successor only waits.
    with (
        mock.patch.object(storage, "LEASE_SECONDS", LEASE),
        asyncio.Runner(loop_factory=lambda: SeededLoop(rng)) as runner,
    ):
        return runner.get_loop().run_until_complete(Trial(plan, seed).run(rng))


class Trial:
    def __init__(self, plan, seed):
        self.plan = plan
        self.world = World(plan.steps)
        self.store = SimulatedStore(seed=seed, **plan.store)
        self.events = Counter()
        self.processes = []
        self.serving = {}
        """Where each domain's clients go. A frozen process keeps them until it has thawed."""
        self.zombies = []
        # Nothing renews or polls on a store that is not shared, so hours of retries cost little.
        self.shared = bool(plan.upsets) or not any(
            sent.failures or sent.every for step in plan.steps for sent in step.scheduled()
        )

    async def run(self, rng):
        plan, world, self.loop = self.plan, self.world, asyncio.get_running_loop()
        self.loop.when_spinning(lambda _: model.require(False, "every run ends", "it spins"))
        self.network = SimulatedNetwork(Faults(**plan.network), rng)
        try:
            async with asyncio.timeout(60) as limit:
                for name in plan.domains:
                    await self.start(name, plan.release, 0)
                self.began = self.loop.time()
                await asyncio.gather(
                    self.suffer(),
                    *map(self.make, plan.requests),
                    *(self.passivate(*each) for each in plan.passivations),
                )
                await self.let_requests_arrive()
                if self.shared and not await self.drain(50 * PACE):
                    await self.stop_sharing()
                if not self.shared:
                    limit.reschedule(LIMIT)
                await self.drain(math.inf)
                for address in plan.addresses:
                    await self.read(address)
        except TimeoutError:
            model.check_safety(plan, world)
            raise model.Violation("every run ends", await self.calls("pending")) from None
        finally:
            for process in self.processes:
                await process.leave()
        world.dead = {
            to_json(payload_of(each).args[0])["mark"] for each in await self.calls("dead")
        }
        model.check(plan, world)
        errors, runs = Counter(each.error for each in world.outcomes), world.runs.values()
        return {
            "calls": len(world.outcomes),
            "runs": len(runs),
            "unknown outcomes": sum(each.fate == "unknown" for each in world.outcomes),
            "refused repeats": errors["AlreadyRan"],
            "call-backs": sum(each.lender is not None for each in runs),
            "compensations": sum(each.put_back for each in runs),
            "evictions": errors["Evicted"],
            "denials": errors["CallDenied"],
            "dead letters": len(world.dead),
            "victims": self.events["deadlock.broken"],
            "clock steps": len(world.clock_steps),
            "new owners": len(self.processes) - len(plan.domains),
        }

    async def start(self, name, release, clock):
        process = Process(self, name, min(release, RELEASES - 1), clock, self.shared)
        self.processes.append(process)
        await process.ready.wait()
        self.serving[name] = process

    async def until(self, at):
        if (seconds := self.began + at - self.loop.time()) > 0:
            await asyncio.sleep(seconds)

    # Misfortunes.

    async def suffer(self):
        for upset in self.plan.upsets:
            await self.until(upset.at)
            await self.upset(upset)

    async def upset(self, upset):
        old = self.serving[upset.domain]
        if upset.kind == "freeze":
            old.freeze()
            self.zombies.append(old)
        elif upset.kind != "clock":
            await (old.crash() if upset.kind == "crash" else old.leave())
            await asyncio.sleep(upset.seconds)
        clock, began = (
            old.connection.clock if upset.clock is None else upset.clock,
            self.loop.time(),
        )
        if upset.kind == "clock":
            old.connection.clock = clock
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(10):
                    await self.start(upset.domain, old.release + upset.upgrade, clock)
            model.require(self.loop.time() < began + 9, "a successor starts", upset)
        if upset.clock is not None:
            self.world.clock_steps.append(self.loop.time())
        if upset.kind == "freeze":
            await asyncio.sleep(upset.seconds)
            old.connection.thawed.set()
            await asyncio.sleep(10 * PACE)
            self.zombies.remove(old)
            await old.leave()

    async def stop_sharing(self):
        self.shared = False
        for name in self.plan.domains:
            self.plan.upsets.append(last := Upset(self.loop.time(), "deploy", name))
            await self.upset(last)
        for address in self.plan.addresses:  # such a store sends nothing until an actor is made
            await self.read(address)

    async def passivate(self, at, address):
        await self.until(at)
        if "/account/" in address:
            with contextlib.suppress(UnknotError):
                await stop(self.serving[address.partition("/")[0]].ref(address))

    # Clients.

    async def make(self, request):
        await self.until(request.at)
        zombies = [each for each in self.zombies if each.domain.name == request.domain]
        stale = zombies and round(request.at * 1e6) % 2
        process = zombies[0] if stale else self.serving[request.domain]
        requests = [request, request.sibling] if request.sibling else [request]

        async def attempt_all():
            await asyncio.gather(*(self.attempt(each, process, each.timeout) for each in requests))

        if request.sibling:
            with contextlib.suppress(UnknotError):
                await process.domain.ref(Desk, f"{request.domain}/desk/front").serve(attempt_all)
        else:
            await self.attempt(request, process, request.timeout)
        for each in requests:
            if each.how == "once":
                await self.repeat(each)

    async def repeat(self, request):
        """Send it again until a repeat has had an answer."""
        for tries in range(7):
            await asyncio.sleep(PACE * 3 * 2**tries)
            outcome = await self.attempt(request, self.serving[request.domain])
            if outcome.fate == "replied" or outcome.error == "AlreadyRan":
                return
            if len(self.world.runs_of(request.step)) > 2:
                return

    async def attempt(self, request, process, timeout=None):
        await self.until(request.at)
        self.world.outcomes.append(outcome := Outcome(request, self.loop.time()))
        try:
            with call_options(timeout=timeout):
                view = await self.send(request, process)
        except (KeyError, UnknotError) as error:
            outcome.error, outcome.text = type(error).__name__, str(error)
            outcome.started = getattr(error, "started", True)
            if (
                isinstance(error, KeyError | DeadlockError | Evicted)
                or outcome.started is False
                or (isinstance(error, StoreError) and outcome.started)
            ):
                outcome.fate = "undone"
        else:
            outcome.fate = "replied" if view else "taken"
            outcome.log, outcome.token, outcome.verdict = view or (None, 0, "")
        return outcome

    def send(self, request, process):
        ref = process.ref(request.address)
        if request.step is None:
            return ref.read()
        order = process.order(request.step.mark)
        match request.how:
            case "once":
                return once(ref.perform, key=str(order.mark))(order)
            case "tell":
                return tell(ref.perform, order)
            case "delegate":
                sla = SLA(deadline=1)
                return delegate(ref.perform, sla, accept=lambda c: isinstance(c, Evictable))(order)
        return ref.perform(order)

    async def read(self, address, domain=None):
        request = Request(0, domain or address.partition("/")[0], address, None)
        for tries in itertools.count():
            if (await self.attempt(request, self.serving[request.domain])).fate == "replied":
                return
            await asyncio.sleep(5 * PACE * 2**tries)

    # The end.

    async def let_requests_arrive(self):
        """A tell, or a call whose client has left, may be on its way. A read cannot overtake it."""
        for outcome in list(self.world.outcomes):
            if outcome.fate in ("taken", "unknown"):
                await self.read(outcome.request.address, outcome.request.domain)

    async def drain(self, seconds):
        """Wait until no call is open and none is scheduled. False if that takes too long."""
        pause, end = PACE, self.loop.time() + seconds
        schedulers = [each.federation.__unknot__.scheduler for each in self.serving.values()]
        while not all(each.is_idle() for each in schedulers) or await self.calls("pending"):
            if self.loop.time() > end:
                return False
            await asyncio.sleep(pause)
            pause *= 1.5
        return True

    async def calls(self, table):
        return [call async for page in self.store.scan([table]) for call in page]
