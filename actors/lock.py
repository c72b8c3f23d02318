"""A readers-writer lock whose waits are in the wait graph."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import aiorwlock

from unknot.actors.blocks import SingleUse
from unknot.actors.call import Wait, turn_or_errand

if TYPE_CHECKING:
    from unknot.actors.core import Core


class _AskAgain(Exception):
    pass


class Hold(Wait):
    """`task` holds the lock. It is a node of the graph, but not itself one of the owner's waits."""

    lock: "RWLock"


class LockWait(Wait):
    lock: "RWLock"
    writes: bool
    granted: asyncio.Future[None]

    def is_open(self) -> bool:
        return super().is_open() and not self.granted.done()


class RWLock:
    """For state that several actors or turns of one domain share.

    It belongs to the task that took it, which may take it again but not upgrade it. Writers go
    first. If waiting for it closes a knot, the wait may fail with `DeadlockError`.
    """

    def __init__(self) -> None:
        self._lock = aiorwlock.RWLock(fast=True)
        # aiorwlock shows neither its holders nor its waiters.
        self._holds: dict[Hold, None] = {}
        self._readers: dict[LockWait, None] = {}
        self._writers: dict[LockWait, None] = {}

    def read(self) -> AbstractAsyncContextManager[None]:
        return SingleUse("lock.read()", self._held(writes=False))

    def write(self) -> AbstractAsyncContextManager[None]:
        return SingleUse("lock.write()", self._held(writes=True))

    @asynccontextmanager
    async def _held(self, *, writes: bool) -> AsyncIterator[None]:
        side = self._lock.writer if writes else self._lock.reader
        hold = Hold(None, turn_or_errand(), asyncio.current_task(), self)
        while True:
            with suppress(_AskAgain):
                await self._acquire(side.acquire(), hold, writes)
                break
        self._holds[hold] = None
        try:
            yield
        finally:
            del self._holds[hold]
            hold.owner = hold.task = None
            side.release()

    async def _acquire(
        self, acquiring: Coroutine[Any, Any, None], hold: Hold, writes: bool
    ) -> None:
        """Step aiorwlock's coroutine by hand, to get the future that recovery may have to fail."""
        try:
            granted: asyncio.Future[None] = acquiring.send(None)
        except StopIteration:
            return
        # aiorwlock takes an exception on its own future for a grant, so errors go to another.
        woken: asyncio.Future[None] = granted.get_loop().create_future()
        granted.add_done_callback(lambda _: woken.done() or woken.set_result(None))
        wait = LockWait(woken, hold.owner, None, self, writes, granted)
        waiters = self._writers if writes else self._readers
        waiters[wait] = None
        wait.enlist()
        if (domain := self._domain_of(wait)) is not None:
            domain.watcher.notice(wait, True)
        try:
            await woken
        except BaseException:
            granted.cancel()
            with suppress(asyncio.CancelledError):  # it gives back a grant only when cancelled
                acquiring.throw(asyncio.CancelledError())
            if writes:
                self._unpark_readers()
            raise
        else:
            with suppress(StopIteration):
                acquiring.send(None)
        finally:
            del waiters[wait]
            wait.delist()
            if domain is not None:
                domain.watcher.forget(wait)

    def _unpark_readers(self) -> None:
        """aiorwlock leaves readers parked behind a writer that has gone, until all leave."""
        if not self._lock.writer.locked and not any(wait.is_open() for wait in self._writers):
            for wait in self._readers:
                wait.deliver(_AskAgain())

    def _domain_of(self, wait: LockWait) -> "Core | None":
        owners = (party.owner for parties in ([wait], self._holds) for party in parties)
        return next((owner.domain for owner in owners if owner and owner.domain), None)
