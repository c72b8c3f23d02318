"""The app with runs. Its handlers do what the plan's jobs say, as their release has them."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from tests.durable_campaign.plans import PACE
from tests.durable_campaign.runs.world import Effect, Try
from unknot import (
    DurableActor,
    Log,
    RunCancelled,
    UnknotError,
    current_call,
    emit,
    reader,
    receive,
    resumable,
    sleep,
    start,
    step,
)

KEEP = 3600


@dataclass
class Ledger:
    log: list[int] = field(default_factory=list)
    entries: Log[int] = field(default_factory=Log)
    """The same, less those that were dropped."""
    dropped: int = 0


class Agent(DurableActor[Ledger]):
    def __init__(self, plan, world, release):
        self._plan, self._world, self._release = plan, world, release

    @resumable(keep=KEEP)
    async def run(self, mark: int) -> int:
        job = next(each for each in self._plan.jobs if each.mark == mark)
        self._world.passes[mark].append(list(self.state.log))
        self._write(mark)
        if job.undoes:
            self.compensate(self.ref(Agent, self._plan.vault).note, -mark)
        try:
            await self._do(job.ops[:: -1 if job.reorders and self._release == 1 else 1])
        except RunCancelled:
            if not job.catches:
                raise
            await step("tidy", asyncio.sleep, PACE)
        except asyncio.CancelledError:
            await step("unwind", self._unwind, mark)
            raise
        if job.fails:
            raise KeyError(mark)
        return mark

    async def plan(self, mark: int) -> None:
        self.schedule(self.run, name=str(mark))(mark)

    async def note(self, mark: int, fails: bool = False, drops: int = 0) -> int:
        self._write(mark)
        self.state.dropped += drops
        self.state.entries.drop(drops)
        await asyncio.sleep(PACE / 2)
        if fails:
            raise KeyError(mark)
        return mark

    async def erase(self) -> None:
        self.forget()

    @reader
    async def peek(self) -> tuple[list[int], int, list[int]]:
        log, dropped = self.state.log, self.state.dropped
        await asyncio.sleep(PACE / 2)
        return log, dropped, await self.state.entries.read()

    @reader
    async def watch(self, after: int) -> AsyncIterator[tuple[int, int]]:
        async for each in self.state.entries.follow(after):
            yield each

    def _write(self, mark):
        self.state.log.append(mark)
        self.state.entries.append(mark)

    async def _unwind(self, mark: int) -> None:
        self._world.unwound.append(mark)

    async def _do(self, ops) -> None:
        for op in (each for each in ops if self._release in each.releases):
            if op.kind == "emit":
                await emit([op.mark])
            elif op.kind == "fork":
                await self._fork(op)
            else:
                for repetition in range(op.times):
                    await self._try(op, repetition)

    async def _fork(self, op):
        tasks = [asyncio.ensure_future(self._do(each)) for each in op.branches]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _try(self, op, repetition):
        world, now = self._world, asyncio.get_running_loop().time
        differs = op.differs and self._release == 1 and world.outcomes(op, repetition)
        world.tries[op.mark, repetition].append(seen := Try(now(), int(bool(differs))))
        try:
            seen.outcome = await self._begin(op, repetition, seen.argument)
        except (KeyError, UnknotError) as error:
            seen.outcome, seen.order = type(error).__name__, world.tick()
            if isinstance(error, RunCancelled):
                raise
        else:
            seen.order = world.tick()
        finally:
            seen.ended = now()

    def _begin(self, op, repetition, argument):
        """What tells steps apart is in closures, so that only their names can match them."""
        name, world = f"op {op.mark}", self._world

        async def work(argument: int) -> list[int]:
            effect = Effect(world.tick(), current_call().key)
            world.effects[op.mark, repetition].append(effect)
            for n in range(op.emits):
                await emit([op.mark, repetition, n, effect.order])
            await asyncio.sleep(op.seconds)
            if op.raises:
                raise KeyError(op.mark)
            return [op.mark, repetition, effect.order]

        async def nest() -> None:
            await self._do(op.branches[0])

        async def join() -> int:
            return await (await start(child.run)(op.child.mark)).result()

        match op.kind:
            case "work":
                return step(name, work, argument)
            case "nest":
                return step(name, nest)
            case "note":
                return step(name, self.ref(Agent, op.address).note, op.mark)
            case "sleep":  # a sleep is known by its length
                return sleep(op.seconds + op.mark * 1e-6)
            case "receive":
                return receive(name, int, op.seconds)
        child = self.ref(Agent, op.child.address)
        return step(name, join) if op.child.how == "start" else step(name, child.run, op.child.mark)
