"""A node's one writer. It owns the changes that wait, and commits them in groups.

Every commit carries the epoch of the node's lease, so none lands after another node has taken over.
A partition leaves a node in two ways only: with that lease revoked, or once the node has had its
writer refuse the partition's changes, and `settle`.
"""

import asyncio
from collections.abc import Callable, Sequence

import anyio

from unknot.core.errors import StoreError
from unknot.storage.lease import NodeLease
from unknot.storage.rows import MAX_CHANGE_BYTES, Change, Lease, batch_length
from unknot.storage.store import LeaseLost, OutcomeUnknown, Store, StoreUnavailable

_MAX_GROUP = 1000
_ASK_ABOUT_DOUBT_EVERY = 2.0
_PASSES_TO_NEXT_CHANGE = 3
"""After a commit, the loop takes one pass each for the reply, the next call, and its turn."""

Outcome = asyncio.Future[StoreError | None]


class InDoubt(OutcomeUnknown):
    """A commit about which the store could not be asked in time. It is asked until it answers.

    `kept` then gives the answer, or None if the domain is lost first.
    """

    def __init__(self, message: str, changes: Sequence[Change]) -> None:
        super().__init__(message)
        self.changes = changes
        self.kept: asyncio.Future[bool | None] = asyncio.get_running_loop().create_future()


class Writer:
    """Commits a node's changes.

    Keep `run()` going in a task, and `await flush()` before the lease is released.
    """

    def __init__(self, lease: NodeLease, owns: Callable[[str], bool] | None = None) -> None:
        """A node that has only some partitions says which addresses it `owns`."""
        self._owns = owns
        self.lease = lease
        self.store = lease.store
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[Change, Outcome]] = []
        self._unsettled: list[tuple[Change, Outcome]] = []
        self._newest: dict[str, Change] = {}
        """For each address that has a change waiting or unsettled, the last one."""
        self._doubt: InDoubt | None = None
        self._work = asyncio.Event()
        self.on_written: Callable[[list[Change]], None] = lambda changes: None
        """It hears of each group that was tried, before any of those who wait for it."""
        lease.at_end(self._end)

    async def run(self) -> None:
        """Write, and keep the lease, until cancelled."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.lease.keep_renewing)
                await self._keep_writing()
        finally:
            self.lease.let_go()
            stopped = f"domain {self.lease.domain} stopped during a commit"
            for _, outcome in self._unsettled:
                _settle(outcome, OutcomeUnknown(stopped))

    def commit(self, change: Change) -> Outcome:
        """Add the change to the next group. The future gives None, or the error.

        The change is written even if nobody waits for the future, or it is cancelled. The error is
        an `OutcomeUnknown` only if the store has been asked what happened, and could not say.
        """
        outcome: Outcome = self._loop.create_future()
        if self.lease.lost is not None:
            outcome.set_result(self.lease.lost)
        elif self._owns is not None and change is not _BARRIER and not self._owns(change.address):
            outcome.set_result(LeaseLost(f"{change.address} has moved to another node"))
        elif (size := change.size) > MAX_CHANGE_BYTES:
            outcome.set_result(
                StoreError(
                    f"one commit of {change.address} comes to {size:,} bytes, and the limit is "
                    f"{MAX_CHANGE_BYTES >> 20} MiB: `await self.commit()` after fewer calls"
                )
            )
        else:
            self._waiting.append((change, outcome))
            self._newest[change.address] = change
            self._work.set()
        return outcome

    async def flush(self, address: str | None = None) -> None:
        """Wait until the commits made so far have ended, so that a read is not behind them."""
        has_changes = self._newest if address is None else address in self._newest
        if has_changes and self.lease.lost is None:
            await self.commit(_BARRIER)

    async def settle(self) -> None:
        """Return when no commit made so far can still land. Raises `StoreError`."""
        if (failure := await self.commit(_BARRIER)) is not None:
            raise failure

    async def _keep_writing(self) -> None:
        while True:
            if self._doubt is None:
                await self._work.wait()
            else:
                with anyio.move_on_after(_ASK_ABOUT_DOUBT_EVERY):
                    await self._work.wait()
                self.commit(_BARRIER)
            self._work.clear()
            while self._waiting:
                count = batch_length(change.size for change, _ in self._waiting[:_MAX_GROUP])
                self._unsettled = self._waiting[:count]
                del self._waiting[:count]
                await self._write(self._unsettled)
                for change, _ in self._unsettled:
                    if self._newest.get(change.address) is change:
                        del self._newest[change.address]
                self._unsettled = []
                if self._waiting and self.store.needs_the_gil:
                    # The turns that this commit woke will keep the store's thread from running.
                    # So waiting costs nothing, and their next changes can share one sync.
                    for _ in range(_PASSES_TO_NEXT_CHANGE):
                        await asyncio.sleep(0)

    async def _write(self, group: list[tuple[Change, Outcome]]) -> None:
        changes = [change for change, _ in group if change is not _BARRIER]
        failure: StoreError | None = None
        try:
            if self._doubt is not None:  # a later write would blur the answer
                await self._end_doubt(self._doubt)
            if changes:
                await self._commit(changes)
        except LeaseLost as error:
            failure = error
            self.lease.lose(error)
        except (StoreUnavailable, OutcomeUnknown) as error:
            failure = error
        except StoreError as error:
            failure = error
            if len(group) > 1:
                # One row may be to blame, so halve the group until that row stands alone.
                await self._write(group[: len(group) // 2])
                await self._write(group[len(group) // 2 :])
        self.on_written(changes)
        for _, outcome in group:
            _settle(outcome, failure)

    async def _commit(self, changes: list[Change]) -> None:
        try:
            await self.store.commit(self.lease.row, changes)
        except OutcomeUnknown as error:
            doubt = self._doubt = InDoubt(str(error), changes)
            try:
                kept = await self._end_doubt(doubt)
            except StoreError:
                raise doubt from None
            if not kept:
                raise StoreUnavailable(f"{error}, and it was not kept") from None

    async def _end_doubt(self, doubt: InDoubt) -> bool:
        """Find out whether the commit was kept. If that fails too, this has changed nothing."""
        try:
            kept = await _was_kept(self.store, self.lease.row, doubt.changes)
            await self.lease.renew()  # or what was read might be a later owner's work
        except StoreError as error:
            raise self.lease.lost or StoreUnavailable(str(error)) from None
        self._doubt = None
        doubt.kept.set_result(kept)
        return kept

    def _end(self, reason: LeaseLost) -> None:
        for _, outcome in self._waiting:
            _settle(outcome, reason)
        self._waiting.clear()
        if (doubt := self._doubt) is not None:
            self._doubt = None
            doubt.kept.set_result(None)


_BARRIER = Change("")
"""Writes nothing. Its outcome is settled after those of the changes before it."""


async def _was_kept(store: Store, lease: Lease, changes: Sequence[Change]) -> bool:
    """A commit is kept whole or not at all, so any one row that it wrote tells."""
    for change in changes:
        if change.state is not None or (change.forget and change.revision):
            return await store.state(change.address) == change.state
        for receipt in change.receipts:
            return await store.receipt(receipt.address, receipt.key) == receipt
        for call in change.schedule:
            return await store.call(call.id) == call
    await store.commit(lease, changes)  # what is left does no harm if it is applied twice
    return True


def _settle(outcome: Outcome, failure: StoreError | None) -> None:
    if not outcome.done():
        outcome.set_result(failure)
