"""Processes on one virtual loop, which can be frozen or cut from the store one at a time."""

import asyncio
import contextvars
import inspect
from contextlib import contextmanager
from functools import partial

from msgspec import msgpack

from unknot.core.address import domain_of
from unknot.core.shares import Shares, partition_of
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import Store, StoreUnavailable
from unknot.testing.loop import SeededLoop, VirtualLoop

STORE_PATIENCE = 10.0


class _Owned(VirtualLoop):
    def call_soon(self, callback, *args, context=None):
        process = getattr(getattr(callback, "__self__", None), "made_in", self.current)
        context = contextvars.copy_context() if context is None else context
        run = partial(self._run_in, process, callback, args, context, None)
        return super().call_soon(run, context=context)


class ProcessLoop(SeededLoop, _Owned):
    """Each task and callback belongs to the process that made it. None is the campaign's own."""

    def __init__(self, rng):
        self.current = None
        self._frozen = {}
        super().__init__(rng)

    def new_task(self, coro, **options):
        task = super().new_task(coro, **options)
        task.made_in = self.current
        return task

    def call_at(self, when, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        run = partial(self._run_in, self.current, callback, args, context)
        timer = super().call_at(when, lambda: run(timer), context=context)
        return timer

    @contextmanager
    def inside(self, process):
        before, self.current = self.current, process
        try:
            yield
        finally:
            self.current = before

    def freeze(self, process):
        self._frozen[process] = []

    def thaw(self, process):
        for late in self._frozen.pop(process, ()):
            VirtualLoop.call_soon(self, self._run_in, *late, context=late[3])

    def _run_in(self, process, callback, args, context, timer):
        if process in self._frozen:
            self._frozen[process].append((process, callback, args, context, timer))
        elif timer is None or not timer.cancelled():
            self.current = process
            callback(*args)


class WatchedStore(SimulatedStore):
    """It notes each change that is written by a node which does not own its address just then."""

    def __init__(self, **options):
        super().__init__(**options)
        self.trespasses = []
        self._writer = None
        self._decoded = None, None

    def shares(self, domain):
        data = self._leases[domain].shares
        if data is not self._decoded[0]:
            self._decoded = data, msgpack.decode(data, type=Shares)
        return self._decoded[1]

    def owner(self, address):
        return self.shares(address.partition("/")[0]).owner(partition_of(address))

    def _check_epoch(self, lease):
        self._writer = lease.domain
        super()._check_epoch(lease)

    def _apply(self, change):
        if self._writer != domain_of(self._writer) and self.owner(change.address) != self._writer:
            self.trespasses.append(f"{self._writer} wrote {change.address} at {self.now():.3f}")
        super()._apply(change)


class Connection:
    """One process's way to a store. While it is cut, operations wait for a time and then fail."""

    def __init__(self, store):
        self._store = store
        self.away = None
        self.patience = STORE_PATIENCE

    def __getattr__(self, name):
        found = getattr(self._store, name)
        if not inspect.iscoroutinefunction(found) or name == "close":
            return found

        async def operation(*arguments):
            began = self._store.now()
            while self.away:
                if self._store.now() - began >= self.patience:
                    raise StoreUnavailable(self.away)
                await asyncio.sleep(0.1)
            return await found(*arguments)

        setattr(self, name, operation)
        return operation


Store.register(Connection)
