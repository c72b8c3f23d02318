"""The app, and the simulated processes that run it on one store and one network."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from tests.durable_campaign.plans import PACE, Step
from unknot import DurableActor, Federation, Recovery, StoreError, UnknotError
from unknot.actors.api.support import kill, make_keys_repeatable
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import StoreUnavailable


@dataclass
class Ledger:
    log: list[int] = field(default_factory=list)


class Account(DurableActor[Ledger]):
    async def perform(self, step: Step) -> list[int]:
        if step.early is not None:
            self.state.log.append(step.early)
            await self.commit()
        self.state.log.append(step.mark)
        for address, mark in step.sends:
            self.schedule(self.ref(Account, address).note)(mark)
        if step.cancels_reminder:
            self.unschedule("reminder")
        if step.reminder is not None:
            self.schedule(self.note, after=2 * PACE, name="reminder")(step.reminder)
        if step.pause:
            await asyncio.sleep(step.pause)
        if step.asks is not None:
            await self.ref(Account, step.asks).read()
        if step.fails:
            raise KeyError(step.mark)
        return self.state.log

    async def note(self, mark: int) -> None:
        self.state.log.append(mark)

    async def read(self) -> list[int]:
        return self.state.log


class SlowToPassivate(Account):
    async def on_start(self):
        await asyncio.sleep(PACE / 2)

    async def on_stop(self):
        await asyncio.sleep(PACE / 2)


class Connection(SimulatedStore):
    """One process's way to the shared rows. It can be frozen, and it dies with the process."""

    def __init__(self, store):
        vars(self).update(vars(store))
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.dead = False

    async def _travel(self):
        await super()._travel()
        await self.thawed.wait()
        if self.dead:
            raise StoreUnavailable("the process has died")


class Process:
    """Hosts one domain. `domain` is None until it serves."""

    def __init__(self, name, plan, store, network, on_event):
        self.connection = Connection(store)
        self.federation = Federation(
            recovery=Recovery(grace=None), transport=network, store=self.connection, shutdown=0.05
        )
        make_keys_repeatable(self.federation)
        self.federation.subscribe(on_event)
        self.domain = None
        self.ready = asyncio.Event()
        self._network = network
        self._leave = asyncio.Event()
        self._task = asyncio.ensure_future(self._run(name, plan))

    async def crash(self):
        self._network.unplug(self.domain.name)
        self.connection.dead = True
        await kill(self.federation, self.domain)

    def freeze(self):
        """Its own clients still reach it, but the store and the other domains do not answer."""
        self._network.unplug(self.domain.name)
        self.connection.thawed.clear()

    async def leave(self):
        self._leave.set()
        self.connection.thawed.set()
        await self._task

    async def _run(self, name, plan):
        cls = SlowToPassivate if plan.hooks else Account
        with contextlib.suppress(ValueError):  # it has lost its lease
            async with self.federation:
                domain = None
                while domain is None:
                    with contextlib.suppress(StoreError):  # the last owner's renewal was under way
                        domain = await self.federation.domain(name)
                await domain.host(cls, "account", idle=plan.idle)
                if f"{name}/spawned" in plan.addresses:
                    with contextlib.suppress(UnknotError):
                        await domain.spawn(cls, "spawned")
                self.domain = domain
                self.ready.set()
                await self._leave.wait()
