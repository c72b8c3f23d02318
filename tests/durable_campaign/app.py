"""The app under test, in three releases. Its handlers do what the plan's steps say."""

import asyncio
import contextlib
import itertools
from dataclasses import field, make_dataclass
from enum import Enum, auto
from functools import cache, partial

from tests.durable_campaign.plans import PACE
from unknot import Actor, DurableActor, call_options

View = tuple[list[int], int, str]
_tokens = itertools.count(1)


class Paid(Enum):
    BY_CARD = auto()


class Failed(Enum):
    DECLINED = auto()


class Desk(Actor):
    async def serve(self, work):
        await work()


@cache
def release(number, hooks):
    """Release 1 adds a field to the state and one to the argument. Release 2 migrates as it is."""
    kept = [
        ("log", list[int], field(default_factory=list)),
        ("verdict", Paid | Failed, field(default=Failed.DECLINED)),
    ]
    sent = [("mark", int)]
    if number >= 1:
        kept.append(("token", int, field(default_factory=lambda: next(_tokens))))
        sent.append(("note", str, field(default="")))
    Ledger = make_dataclass("Ledger", kept, namespace={"__module__": __name__})
    Order = make_dataclass("Order", sent, namespace={"__module__": __name__})

    class Account(DurableActor[Ledger]):
        state_version = 2 if number >= 2 else 1

        def __init__(self, world):
            self._world = world
            self._waiting = None

        @classmethod
        def migrate(cls, data, version):
            return data

        async def perform(self, order: Order) -> View:
            step, lender = self._world.steps[order.mark], self._waiting
            if lender and self._world.steps[lender.mark].call_back is not step:
                lender = None
            run = self._world.begin(step.mark, asyncio.get_running_loop().time(), lender)
            try:
                await self._write(step, run)
                await self._wait(step, run)
                if len(self._world.runs_of(step)) <= step.failures:
                    await self._fail(step, run)
            except BaseException as error:
                run.raised = type(error).__name__
                raise
            return self._view()

        async def read(self, pause: float = 0.0) -> View:
            if pause:
                await asyncio.sleep(pause)
            return self._view()

        async def relay(self, address: str, mark: int) -> None:
            with contextlib.suppress(KeyError):
                await self.ref(Account, address).perform(Order(mark))

        async def put_back(self, run: int) -> None:
            self._world.runs[run].put_back += 1

        async def _write(self, step, run):
            if step.early:
                self.state.log.append(-run.id)
                await self.commit()
                run.saved = True
            if step.forgets:
                self.forget()
            if step.every and any(each.id in self.state.log for each in self._world.runs_of(step)):
                self.unschedule(f"tick {step.mark}")
            elif step.renews:
                self._send(step)
            self.state.log.append(run.id)
            for sent in step.sends:
                self._send(sent)
            if step.cancels_reminder:
                self.unschedule("reminder")
            if step.reminder:
                remind = self.schedule(self.perform, after=2 * PACE, name="reminder")
                remind(Order(step.reminder.mark))
            if step.undo_at:
                run.took_stock = True
                self.compensate(self.ref(Account, step.undo_at).put_back, run.id)

        def _send(self, step):
            perform = self.ref(Account, step.address).perform
            name = f"tick {step.mark}" if step.every else None
            when = (
                {"cron": step.cron, "zone": "Europe/Paris"} if step.cron else {"every": step.every}
            )
            self.schedule(perform, name=name, **when)(Order(step.mark))

        async def _wait(self, step, run):
            if step.pause:
                await asyncio.sleep(step.pause)
            if step.call_back:
                self._waiting = run
                try:
                    await self.ref(Account, step.asks).relay(step.address, step.call_back.mark)
                finally:
                    self._waiting = None
            elif step.asks:
                await self.ref(Account, step.asks).read(PACE)

        async def _fail(self, step, run):
            if step.fault == "unstorable":
                self.state.verdict, run.raised = "of the wrong type", "unstorable"
            elif step.fault == "timeout":
                desk = self.ref(Desk, f"{self.domain.name}/desk/slow")
                with call_options(timeout=PACE):
                    await desk.serve(partial(asyncio.sleep, 10 * PACE))
            else:
                raise KeyError(step.mark)

        def _view(self):
            state = self.state
            return list(state.log), getattr(state, "token", 0), type(state.verdict).__name__

    class SlowToPassivate(Account):
        async def on_start(self):
            await asyncio.sleep(PACE / 2)

        async def on_stop(self):
            await asyncio.sleep(PACE / 2)

    return SlowToPassivate if hooks else Account, Order
