"""One seed: random work on durable, on-demand actors under random faults, judged by the model."""

import asyncio
import contextlib
import random
from collections import Counter
from unittest import mock

from tests.durable_campaign import model
from tests.durable_campaign.plans import LEASE, PACE, random_plan
from tests.durable_campaign.processes import Account, Process
from unknot import DeadlockError, StoreError, UnknotError, call_options, once, stop
from unknot.actors.durable import storage
from unknot.actors.values import to_json
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Faults
from unknot.testing.loop import SeededLoop
from unknot.testing.network import SimulatedNetwork

LIMIT = 120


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
        self.store = SimulatedStore(seed=seed, **plan.store)
        self.outcomes = []
        self.events = Counter()
        self.processes = []
        self.serving = {}
        """Where each domain's clients go. A frozen process keeps them until it has thawed."""
        self.zombies = []

    async def run(self, rng):
        plan, self.loop = self.plan, asyncio.get_running_loop()
        self.loop.when_spinning(lambda _: model.require(False, "every run ends", "it spins"))
        self.network = SimulatedNetwork(Faults(**plan.network), rng)
        try:
            async with asyncio.timeout(LIMIT):
                for name in plan.domains:
                    self.serving[name] = await self.start(name)
                self.began = self.loop.time()
                await asyncio.gather(
                    self.suffer(),
                    *map(self.make, plan.requests),
                    *(self.passivate(*each) for each in plan.passivations),
                )
                await self.let_abandoned_requests_arrive()
                await self.drain()
                logs = {address: await self.stored_log(address) for address in plan.addresses}
        except TimeoutError:
            raise model.Violation("every run ends", await self.pending()) from None
        finally:
            for process in self.processes:
                await process.leave()
        model.check(plan, self.outcomes, logs)
        model.require(not self.events["schedule.dead"], "every scheduled call runs", "one is dead")
        return {
            "calls": len(self.outcomes),
            "marks kept": sum(map(len, logs.values())),
            "unknown outcomes": sum(each.fate == "unknown" for each in self.outcomes),
            "victims": self.events["deadlock.broken"],
            "new owners": len(plan.upsets),
        }

    async def start(self, name):
        def count(event):
            self.events[event.kind] += 1

        process = Process(name, self.plan, self.store, self.network, count)
        self.processes.append(process)
        await process.ready.wait()
        return process

    async def until(self, at):
        await asyncio.sleep(self.began + at - self.loop.time())

    async def suffer(self):
        for upset in self.plan.upsets:
            await self.until(upset.at)
            old = self.serving[upset.domain]
            if upset.kind == "freeze":
                old.freeze()
                self.zombies.append(old)
            else:
                await (old.crash() if upset.kind == "crash" else old.leave())
                await asyncio.sleep(upset.seconds)
            self.serving[upset.domain] = await self.start(upset.domain)
            if upset.kind == "freeze":
                await asyncio.sleep(upset.seconds)
                old.connection.thawed.set()
                await asyncio.sleep(10 * PACE)
                self.zombies.remove(old)
                await old.leave()

    async def passivate(self, at, address):
        await self.until(at)
        if "/account/" in address:
            with contextlib.suppress(UnknotError):
                await stop(self.serving[address.partition("/")[0]].domain.ref(Account, address))

    async def make(self, request):
        """With `once`, a request is sent until it has an answer, and then once more."""
        await self.until(request.at)
        began, timeout = self.loop.time(), request.timeout
        zombies = [each for each in self.zombies if each.domain.name == request.domain]
        process = zombies[0] if zombies and round(request.at * 1e6) % 2 else None
        answers = 0
        for tries in range(8):
            outcome = await self.attempt(request, process, began, timeout)
            self.outcomes.append(outcome)
            answers += outcome.fate == "replied"
            if not request.once or answers == 2 or outcome.error == "KeyError":
                return
            process = timeout = None
            await asyncio.sleep(PACE * 2**tries)

    async def attempt(self, request, process, began, timeout):
        ref = (process or self.serving[request.domain]).domain.ref(Account, request.address)
        method = once(ref.perform, key=str(request.step.mark)) if request.once else ref.perform
        try:
            with call_options(timeout=timeout):
                log = await (ref.read() if request.step is None else method(request.step))
        except (KeyError, UnknotError) as error:
            undone = (
                isinstance(error, KeyError | DeadlockError)
                or error.started is False
                or (isinstance(error, StoreError) and error.started is True)
            )
            fate = "undone" if undone else "unknown"
            return model.Outcome(request, began, self.loop.time(), fate, None, type(error).__name__)
        return model.Outcome(request, began, self.loop.time(), "replied", list(log))

    async def let_abandoned_requests_arrive(self):
        """One whose client has timed out may be on its way. A later call cannot overtake it."""
        for outcome in self.outcomes:
            if outcome.error == "DeadlineExceeded":
                domain = self.serving[outcome.request.domain].domain
                with contextlib.suppress(UnknotError):
                    await domain.ref(Account, outcome.request.address).read()

    async def drain(self):
        """Wait until no call is open and none is scheduled."""
        pause = PACE
        while (
            any(
                not each.federation.__unknot__.scheduler.is_idle() for each in self.serving.values()
            )
            or await self.pending()
        ):
            await asyncio.sleep(pause)
            pause *= 1.5

    async def pending(self):
        return [call async for page in self.store.scan(["pending"]) for call in page]

    async def stored_log(self, address):
        """From the store itself. What the actor says must agree."""
        while True:
            with contextlib.suppress(UnknotError):
                domain = self.serving[address.partition("/")[0]].domain
                in_memory = await domain.ref(Account, address).read()
                break
            await asyncio.sleep(10 * PACE)
        state = await self.store.state(address)
        stored = to_json(state.data)["log"] if state else []
        story = f"{address} says {in_memory}, and the store {stored}"
        model.require(in_memory == stored, "memory agrees with the store", story)
        return stored
