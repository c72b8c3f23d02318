"""One seed: random runs, turns and readers under random faults, judged by the model."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from functools import partial

from tests.durable_campaign.model import Violation, require
from tests.durable_campaign.plans import PACE, Upset
from tests.durable_campaign.runs import model
from tests.durable_campaign.runs.app import KEEP, Agent
from tests.durable_campaign.runs.plans import random_plan
from tests.durable_campaign.runs.world import World
from tests.durable_campaign.stage import Stage
from unknot import (
    InvalidCall,
    Retracted,
    Run,
    RunCancelled,
    RunNotFound,
    RunPaused,
    UnknotError,
    once,
    start,
)

LIMIT = 40


def run_trial(seed):
    """Returns what happened, or raises `Violation`."""
    rng = random.Random(seed)
    return Trial(random_plan(rng), World(), seed).play(rng)


class Trial(Stage):
    def classes_of(self, release):
        return Agent, None

    async def set_up(self, process, domain):
        agent = partial(Agent, self.plan, self.world, process.release)
        await domain.host(agent, "account", idle=self.plan.idle)

    async def run(self, rng):
        plan, world, self.retractions = self.plan, self.world, 0
        started = [job for job in plan.jobs if job.domain and job.how == "start"]
        self.clients = []
        try:
            async with asyncio.timeout(LIMIT) as limit:
                await self.open(rng)
                watches = [each for each in plan.visits if each.kind == "watch"]
                self.clients += (asyncio.ensure_future(self.watch(each)) for each in watches)
                await self.together(
                    self.suffer(),
                    *(self.submit(job) for job in plan.jobs if job.domain),
                    *(self.visit(each) for each in plan.visits if each not in watches),
                    *(self.passivate(*each) for each in plan.passivations),
                )
                await self.settle(watches)
                for job in started:
                    await self.insist(job, partial(self.look_at_end, job))
                model.check(plan, world, self.events)
                compensations = sum(each < 0 for each in world.log_of(plan.vault))
                if started and plan.ends_by:
                    limit.reschedule(2 * KEEP)
                    await self.check_deletion(started[0])
        except TimeoutError:
            model.check_safety(plan, world)
            raise Violation("every run ends", await self.calls("pending")) from None
        finally:
            for client in self.clients:
                client.cancel()
            await asyncio.gather(*self.clients, return_exceptions=True)
            for process in self.processes:
                await process.leave()
        outcomes = [each for tries in world.tries.values() for each in tries if each.order]
        return {
            "runs": sum(map(bool, world.passes.values())),
            "replays": sum(len(each[1:]) for each in world.passes.values()),
            "steps and waits": len(outcomes),
            "steps run again": sum(len(each[1:]) for each in world.effects.values()),
            "signals": len(world.signalled),
            "cancelled": Counter(world.states.values())["cancelled"],
            "compensations": compensations,
            "pauses": self.events["run.paused"],
            "victims": sum(each.outcome == "DeadlockError" for each in outcomes),
            "retractions": self.retractions,
            "reads": len(world.peeks),
            "entries followed": sum(map(len, world.watched.values())),
            "new owners": len(self.processes) - len(plan.domains),
        }

    async def together(self, *work):
        self.clients += (tasks := [asyncio.ensure_future(each) for each in work])
        await asyncio.gather(*tasks)

    # Clients.

    async def insist(self, whose, ask, *, may_fail=False):
        """Ask until there is an answer. A handle may fail only if the client's own process does."""
        for tries in itertools.count():
            process = self.serving[whose.domain]
            try:
                return await ask(process.ref(whose.address))
            except UnknotError as error:
                is_excused = may_fail or not process.is_well() or isinstance(error, RunPaused)
                require(is_excused, "a handle goes on through faults", repr(error), whose)
            await asyncio.sleep(PACE * 1.5**tries)

    async def submit(self, job):
        world, key = self.world, str(job.mark)
        await self.until(job.at)
        if job.how == "call":
            process = self.serving[job.domain]
            try:
                world.results[job.mark] = await _outcome_of(process.ref(job.address).run(job.mark))
            except UnknotError as error:
                is_excused = not process.is_well() or isinstance(error, RunPaused)
                never_ran = error.started is False and not world.passes[job.mark]
                require(is_excused or never_ran, "a caller stays with its run", repr(error), job)
            return
        if job.how == "schedule":
            await self.insist(job, lambda ref: once(ref.plan, key=key)(job.mark), may_fail=True)
        else:
            await self.insist(job, lambda ref: start(ref.run, id=key)(job.mark), may_fail=True)
        world.taken.add(job.mark)
        asks = [(op.signal_at, partial(self.signal, op)) for op in job.all_ops()]
        asks += [(job.cancel_at, self.cancel), (job.follow_at, self.follow)]
        await self.together(*(self.ask_at(job, *each) for each in asks if each[0] is not None))

    async def ask_at(self, job, at, ask):
        await self.until(at)
        await self.insist(job, lambda ref: ask(Run(ref.run, str(job.mark))))

    async def signal(self, op, run):
        try:
            await run.signal(f"op {op.mark}", op.mark)
        except InvalidCall as error:
            require("has ended" in str(error), "an open run takes a signal", error)
        else:
            self.world.signalled[op.mark] = self.loop.time()

    async def cancel(self, run):
        await run.cancel()
        self.world.cancelled[int(run.id)] = self.loop.time()

    async def follow(self, run):
        """After a fault it goes on from the last item that it kept, as a browser would."""
        view = self.world.views.setdefault(int(run.id), {})
        async for offset, item in run.follow(last := max(view, default=0)):
            require(offset > last, "a feed's offsets grow", offset, last)
            last = offset
            if isinstance(item, Retracted):
                self.retractions += 1
                for each in item.offsets:
                    view.pop(each, None)
            else:
                view[offset] = item

    async def visit(self, visit):
        await self.until(visit.at)
        ref, began = self.serving[visit.domain].ref(visit.address), self.loop.time()
        with contextlib.suppress(UnknotError, KeyError):
            if visit.kind == "note":
                await ref.note(visit.mark, visit.fails, visit.drops)
            else:
                self.world.peeks.append((visit, began, await ref.peek()))

    async def watch(self, visit):
        async def read(ref):
            async with contextlib.aclosing(ref.watch(seen[-1][0] if seen else 0)) as entries:
                async for each in entries:
                    seen.append(each)

        seen = self.world.watched[visit.mark]
        await self.until(visit.at)
        await self.insist(visit, read, may_fail=True)

    # The end.

    async def settle(self, watches):
        """It calls no actor, since a run must be resumed with no call from anyone."""
        await self.until(self.plan.network["until"])
        if not watches:
            await self.drain(LIMIT)
            return
        world, quiet, pause = self.world, 0, 3 * PACE  # an open stream keeps `drain` waiting
        while quiet < 2 and self.loop.time() < LIMIT / 2:
            await asyncio.sleep(pause := pause * 1.2)
            is_behind = any(
                len(world.watched[each.mark]) < len(world.log_of(each.address)) for each in watches
            )
            quiet = 0 if is_behind or await self.calls("pending") else quiet + 1
        require(not await self.calls("pending"), "every run ends", await self.calls("pending"))

    async def look_at_end(self, job, ref):
        run, world = Run(ref.run, str(job.mark)), self.world
        world.results[job.mark] = await _outcome_of(run.result())
        world.states[job.mark] = (await run.status()).state
        world.feeds[job.mark] = {offset: item async for offset, item in run.follow()}

    async def check_deletion(self, job):
        if self.plan.ends_by == "forget":
            await self.insist(job, lambda ref: ref.erase(), may_fail=True)
            left = [each for each in await self.calls("entries") if each.address == job.address]
            require(not left, "forget() deletes a run's record", left)
        else:
            self.shared = False  # nothing renews or polls on such a store, so an hour costs little
            for name in self.plan.domains:
                await self.upset(Upset(0, "deploy", name))
            await asyncio.sleep(KEEP)
        status = await self.insist(job, lambda ref: _status_or_none(ref, job))
        require(status is None, "an ended run's record is deleted", status)


async def _status_or_none(ref, job):
    with contextlib.suppress(RunNotFound):
        return await Run(ref.run, str(job.mark)).status()


async def _outcome_of(result):
    try:
        return await result
    except (KeyError, RunCancelled) as error:
        return type(error).__name__
