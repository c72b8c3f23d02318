"""A readers-writer lock whose waits are in the wait graph.

aiorwlock decides who holds the lock, but shows neither its holders nor its waiters, so they are
recorded beside it. Its own futures only ever get a grant or a cancellation: it would take an
exception for a grant. Waiters share these sides of one wait, so that the number of edges does not
grow as readers × writers:

    wait!h    the lock's holders
    wait!w    its waiting writers
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import chain
from typing import Any

import aiorwlock

from unknot.actors.kernel.blocks import SingleUse
from unknot.actors.kernel.wait import Graph, Site, Task, Wait, ensure_activity
from unknot.actors.waits.parts import TaskPart
from unknot.core.recovery import Edge, Node


class RWLock:
    """A readers-writer lock for state that several actors or turns of one domain share.

    It belongs to the task that took it, which may take it again but not upgrade it from reading to
    writing. Writers go first. unknot sees who waits for it, which it cannot for an `asyncio.Lock`,
    so a wait that closes a deadlock may fail with `DeadlockError`.

        async with self.lock.read():
            return self.prices[item]
    """

    def __init__(self) -> None:
        self._state = LockState()

    def read(self) -> AbstractAsyncContextManager[None]:
        """Hold the lock beside other readers, for one `async with` block.

        Raises:
            DeadlockError: On entering, if the wait was failed to break a deadlock.
        """
        return SingleUse("lock.read()", self._state.held(writes=False))

    def write(self) -> AbstractAsyncContextManager[None]:
        """Hold the lock alone, for one `async with` block.

        Raises:
            DeadlockError: On entering, if the wait was failed to break a deadlock.
            RuntimeError: On entering, if this task holds the lock for reading.
        """
        return SingleUse("lock.write()", self._state.held(writes=True))


class _AskAgain(Exception):
    """Wakes a reader that aiorwlock would leave waiting, so that it asks for the lock again."""


class _Lock(aiorwlock.RWLock.core):  # type: ignore[misc,valid-type]
    """aiorwlock's own lock, which lets a task release only what that very task has taken."""

    def release_for(self, holder: Task | None, *, writes: bool) -> None:
        """A block may end in another task: asyncio closes an abandoned generator in a new one."""
        if holder is not (task := asyncio.current_task()):  # only this needs the private names
            kind = self._WL if writes else self._RL
            self._owning[self._owning.index((holder, kind))] = (task, kind)
        if writes:
            self.release_write()
        else:
            self.release_read()


class LockState:
    """A lock, with its holders and its waiters."""

    def __init__(self) -> None:
        self._lock = _Lock(fast=True)
        self.holders: dict[TaskPart, None] = {}
        self._readers: dict[LockWait, None] = {}
        self._writers: dict[LockWait, None] = {}

    def is_written(self) -> bool:
        return bool(self._lock.write_locked)

    def waiting_writers(self) -> "Iterator[LockWait]":
        return (writer for writer in self._writers if writer.is_open())

    @asynccontextmanager
    async def held(self, *, writes: bool) -> AsyncIterator[None]:
        acquire = self._lock.acquire_write if writes else self._lock.acquire_read
        holder = TaskPart(ensure_activity(), asyncio.current_task())
        while True:
            with suppress(_AskAgain):
                await self._acquire(acquire(), holder, writes)
                break
        self.holders[holder] = None
        if holder.home is not None:
            holder.home.vertices.publish(holder)
        try:
            yield
        finally:
            del self.holders[holder]
            task, holder.owner, holder.task = holder.task, None, None
            self._lock.release_for(task, writes=writes)

    async def _acquire(
        self, acquiring: Coroutine[Any, Any, None], who: TaskPart, writes: bool
    ) -> None:
        """Step aiorwlock's coroutine by hand, so that recovery can end the wait with an error."""
        try:
            granted: asyncio.Future[None] = acquiring.send(None)
        except StopIteration:
            return
        woken: asyncio.Future[None] = granted.get_loop().create_future()
        granted.add_done_callback(lambda _: None if woken.done() else woken.set_result(None))
        site = _first_site(who, self.holders)
        wait = LockWait(woken, who.owner, site.router.home if site else None, self, writes, granted)
        waiters = self._writers if writes else self._readers
        waiters[wait] = None
        wait.enlist()
        if site is not None:
            site.router.home.vertices.publish(wait)
            site.watcher.notice(wait, True)
        try:
            await woken
        except BaseException:
            granted.cancel()
            with suppress(asyncio.CancelledError):  # it gives back a grant only when cancelled
                acquiring.throw(asyncio.CancelledError())
            if writes:
                self._wake_readers()
            raise
        else:
            with suppress(StopIteration):
                acquiring.send(None)
        finally:
            del waiters[wait]
            wait.delist()
            if site is not None:
                site.watcher.forget(wait)

    def _wake_readers(self) -> None:
        """aiorwlock leaves readers waiting behind a writer that has gone, until all have left."""
        if not self.is_written() and next(self.waiting_writers(), None) is None:
            for wait in self._readers:
                if wait.is_open():
                    wait.deliver(_AskAgain())


def _first_site(waiter: TaskPart, holders: Iterable[TaskPart]) -> Site | None:
    """A task outside any actor waits in the domain of a holder."""
    for part in chain([waiter], holders):
        if part.owner is not None and (site := part.owner.site) is not None:
            return site
    return None


class LockWait(Wait):
    """One task's wait for a lock."""

    lock: LockState
    writes: bool
    granted: asyncio.Future[None]

    @property
    def label(self) -> str:
        return "the wait for the lock"

    @property
    def method(self) -> str:
        return "lock.write" if self.writes else "lock.read"

    def is_open(self) -> bool:
        return super().is_open() and not self.granted.done()

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        lock = self.lock
        if not self.is_open() or self.owner is None:
            return None
        if side:
            members = lock.holders if side == "!h" else lock.waiting_writers()
            return Node(key, "group", graph.edges_to(members))
        if (group := graph.locate(next(lock.waiting_writers(), self))) is None:
            return None
        side = "!h" if self.writes or lock.is_written() else "!w"
        edges = (Edge(group[0], group[1] + side),)
        return graph.node_for(key, "lock", edges, self.owner, self.method)
