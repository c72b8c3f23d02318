"""The simulated processes that run the app on one store and one network."""

import asyncio
import contextlib
from contextvars import ContextVar

from unknot import Federation, Recovery, StoreError
from unknot.actors.api.support import kill
from unknot.actors.kernel.stamps import random_keys
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import StoreUnavailable
from unknot.values import to_json

_EPOCH = 1e6
"""So that a clock which is set back still shows a time after 1970."""
_by_the_servers_clock = ContextVar("by_the_servers_clock", default=False)


class Connection(SimulatedStore):
    """One process's way to the shared rows. It has its own clock, can be frozen, and can die."""

    def __init__(self, trial, clock, shared):
        vars(self).update(vars(trial.store))
        self.is_shared = shared
        self.clock = clock
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.dead = False
        self._trial = trial

    def now(self):
        return _EPOCH + super().now() + (0 if _by_the_servers_clock.get() else self.clock)

    async def acquire(self, *args):
        return await self._lease(super().acquire(*args))

    async def renew(self, *args):
        return await self._lease(super().renew(*args))

    async def _lease(self, operation):
        """A lease that is left to run out needs a steady clock, such as a database server's."""
        token = _by_the_servers_clock.set(self._trial.plan.has("crash", "freeze"))
        try:
            return await operation
        finally:
            _by_the_servers_clock.reset(token)

    def _apply(self, change):
        super()._apply(change)
        if change.state or change.forget:
            state = self._states.get(change.address)
            log = to_json(state.data)["log"] if state else []
            self._trial.world.stored[change.address].append((super().now(), log))

    def _strikes(self, share):
        return super().now() < self._trial.plan.network["until"] and super()._strikes(share)

    async def _travel(self):
        await super()._travel()
        await self.thawed.wait()
        if self.dead:
            raise StoreUnavailable("the process has died")


class Process:
    """Runs one domain. `domain` is None until it serves."""

    def __init__(self, trial, name, release, clock, shared):
        self.release = release
        self.cls, self.order = trial.classes_of(release)
        self.connection = Connection(trial, clock, shared)
        self.federation = Federation(
            recovery=Recovery(grace=None),
            transport=trial.network,
            store=self.connection,
            shutdown=0.05,
        )
        # Repeatable, but its own, since the ids of signals and runs outlive a process.
        self.federation.__unknot__.keys = random_keys(b"process %d" % len(trial.processes))
        self.federation.subscribe(lambda event: trial.events.update([event.kind]))
        self.domain = None
        self.ready = asyncio.Event()
        self._network = trial.network
        self._leave = asyncio.Event()
        self._was_frozen = False
        self._task = asyncio.ensure_future(self._run(name, trial))

    def ref(self, address):
        return self.domain.ref(self.cls, address)

    def is_leaving(self):
        return self._leave.is_set()

    def is_well(self):
        return not (self.is_leaving() or self.connection.dead or self._was_frozen)

    async def crash(self):
        self._network.unplug(self.domain.name)
        self.connection.dead = True
        await kill(self.federation, self.domain)

    def freeze(self):
        """Its own clients still reach it, but the store and the other domains do not answer."""
        self._network.unplug(self.domain.name)
        self._was_frozen = True
        self.connection.thawed.clear()

    async def leave(self):
        self._leave.set()
        self.connection.thawed.set()
        await asyncio.shield(self._task)

    async def _run(self, name, trial):
        with contextlib.suppress(ValueError):  # it has lost its lease
            async with self.federation:
                domain = None
                while domain is None and not self._leave.is_set():
                    with contextlib.suppress(StoreError):  # the last owner's renewal was under way
                        domain = await self.federation.domain(name)
                if domain is None:
                    return
                await trial.set_up(self, domain)
                self.domain = domain
                self.ready.set()
                await self._leave.wait()
