"""One seed: random work on durable, on-demand actors under random faults, judged by the model."""

import asyncio
import contextlib
import itertools
import math
import random
from collections import Counter
from functools import partial

from tests.durable_campaign import app, model
from tests.durable_campaign.app import Desk
from tests.durable_campaign.plans import PACE, Request, Upset, random_plan
from tests.durable_campaign.stage import Stage
from tests.durable_campaign.world import Outcome, World
from unknot import (
    SLA,
    Admission,
    DeadlockError,
    Evictable,
    Evicted,
    StoreError,
    UnknotError,
    call_options,
    delegate,
    once,
    tell,
)
from unknot.actors.durable.scheduled import payload_of
from unknot.values import to_json

LIMIT = 12 * 3600


def run_trial(seed):
    """Returns what happened, or raises `Violation`."""
    rng = random.Random(seed)
    return Trial(random_plan(rng), seed).play(rng)


class Trial(Stage):
    def __init__(self, plan, seed):
        super().__init__(plan, World(plan.steps), seed)
        # Nothing renews or polls on a store that is not shared, so hours of retries cost little.
        self.shared = bool(plan.upsets) or not any(
            sent.failures or sent.every for step in plan.steps for sent in step.scheduled()
        )

    async def run(self, rng):
        plan, world = self.plan, self.world
        try:
            async with asyncio.timeout(60) as limit:
                await self.open(rng)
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

    def classes_of(self, release):
        return app.release(release, self.plan.hooks)

    async def set_up(self, process, domain):
        plan, account = self.plan, partial(process.cls, self.world)
        options = {"reentrant": plan.reentrant}
        if plan.admission:
            options["admission"] = Admission(evictable=["perform"])
        await domain.host(Desk, "desk", concurrency=100)
        await domain.host(account, "account", idle=plan.idle, max_active=plan.max_active, **options)
        while f"{domain.name}/spawned" in plan.addresses and not process.is_leaving():
            with contextlib.suppress(StoreError):  # its first commit has failed
                await domain.spawn(account, "spawned", **options)
                break

    async def stop_sharing(self):
        self.shared = False
        for name in self.plan.domains:
            self.plan.upsets.append(last := Upset(self.loop.time(), "deploy", name))
            await self.upset(last)
        for address in self.plan.addresses:  # such a store sends nothing until an actor is made
            await self.read(address)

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
