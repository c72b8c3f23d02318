"""One process's hold on one domain in a store: it owns the lease, and the one writer.

Invariants: every write carries the lease's epoch. The lease is trusted only until its length has
passed since the last successful renewal was *sent*, which is before the store lets another process
have it. Once lost or released, it is never used again: a new `Ownership` takes a new epoch.
"""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence

import anyio
from msgspec.structs import replace

from unknot.core.errors import StoreError
from unknot.storage.clock import DomainClock
from unknot.storage.rows import MAX_CHANGE_BYTES, Change, Lease, batch_length
from unknot.storage.store import LEASE_SECONDS, LeaseLost, OutcomeUnknown, Store, StoreUnavailable

_ASK_EVERY = 0.1
_MAX_GROUP = 1000
_ASK_ABOUT_DOUBT_EVERY = 2.0
_PASSES_TO_NEXT_CHANGE = 3
"""After a commit, the loop takes one pass each for the reply, the next call, and its turn."""

_log = logging.getLogger("unknot")

Outcome = asyncio.Future[StoreError | None]


class InDoubt(OutcomeUnknown):
    """A commit about which the store could not be asked in time. It is asked until it answers.

    `kept` then gives the answer, or None if the domain is lost first.
    """

    def __init__(self, message: str, changes: Sequence[Change]) -> None:
        super().__init__(message)
        self.changes = changes
        self.kept: asyncio.Future[bool | None] = asyncio.get_running_loop().create_future()


class Ownership:
    """`await acquire()`, keep `run()` going in a task, and `await release()` at the end."""

    def __init__(
        self,
        store: Store,
        domain: str,
        *,
        seconds: float = LEASE_SECONDS,
        on_lost: Callable[[LeaseLost], None] | None = None,
        before_renewal: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.store = store
        self.domain = domain
        self.token = secrets.token_hex(8)
        """Tells this holder from every other, in any store."""
        self.lease = Lease(domain, 0, "", 0.0)
        self.clock = DomainClock(store)
        self.lost: LeaseLost | None = None
        self.seconds = seconds
        self._before_renewal = before_renewal
        """It may hold a renewal up, so that the lease lapses."""
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._trusted_until = float("-inf")
        self._renewing = asyncio.Lock()
        self._waiting: list[tuple[Change, Outcome]] = []
        self._unsettled: list[tuple[Change, Outcome]] = []
        self._newest: dict[str, Change] = {}
        """For each address that has a change waiting or unsettled, the last one."""
        self._doubt: InDoubt | None = None
        self._work = asyncio.Event()

    async def acquire(
        self, *, standby: bool = False, pace: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Take the domain, waiting for the lease of a dead owner to expire.

        An owner that is seen to renew is alive: that raises `StoreError`, unless `standby` is
        set. A standby waits for as long as it takes, also through an outage of the store.
        `pace` is awaited before each try, in place of a fixed pause.
        """
        holder = f"process {os.getpid()} on {socket.gethostname()} ({self.token})"
        seen, lapses_at = None, math.inf
        while True:
            if pace is not None:
                await pace()
            asked_at = self._loop.time()
            lapsed = seen.expires if seen is not None and asked_at > lapses_at else 0.0
            try:
                lease = await self.store.acquire(self.domain, holder, self.seconds, lapsed)
            except (StoreUnavailable, OutcomeUnknown):
                if not standby:
                    raise
            else:
                if lease.holder == holder:
                    self.lease, self.clock = lease, DomainClock(self.store, lease.clock)
                    self._trusted_until = asked_at + self.seconds
                    return
                if not standby and (seen not in (None, lease) or math.isinf(lease.expires)):
                    raise StoreError(
                        f"domain {self.domain} is owned by {lease.holder} in {self.store.name}: "
                        "stop that process first, or wait for it with standby=True"
                    )
                if lease != seen:  # timed here too, since the store's clock may have been set back
                    seen, lapses_at = lease, self._loop.time() + max(self.seconds, LEASE_SECONDS)
            if pace is None:
                await asyncio.sleep(_ASK_EVERY)

    async def run(self) -> None:
        """Write and renew until cancelled."""
        try:
            async with anyio.create_task_group() as tasks:
                if math.isfinite(self.seconds):
                    tasks.start_soon(self._keep_renewing)
                await self._keep_writing()
        finally:
            self._end(LeaseLost(f"this process has let go of domain {self.domain}"))
            for _, outcome in self._unsettled:
                _settle(outcome, OutcomeUnknown(f"domain {self.domain} stopped during a commit"))

    async def release(self) -> None:
        """Let the commits that have begun end, then free the name for a successor at once."""
        await self.flush()
        if self.lease.epoch:
            self._end(LeaseLost(f"this process has let go of domain {self.domain}"))
            # If this fails, the lease expires by itself.
            with contextlib.suppress(StoreError):
                async with self._renewing:
                    await self._extend(0.0)

    def is_certain(self) -> bool:
        """True if no other process can have the domain now. If not, `confirm` finds out."""
        return self._loop.time() < self._trusted_until

    async def confirm(self) -> None:
        """Return only if the domain was still ours at some moment of this call."""
        if not self.is_certain():
            await self._renew(unless_certain=True)

    def commit(self, change: Change) -> Outcome:
        """Add the change to the next group. The future gives None, or the error.

        The change is written even if nobody waits for the future, or it is cancelled. The error is
        an `OutcomeUnknown` only if the store has been asked what happened, and could not say.
        """
        outcome: Outcome = self._loop.create_future()
        if self.lost is not None:
            outcome.set_result(self.lost)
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
        if self.lost is None and (self._newest if address is None else address in self._newest):
            await self.commit(_BARRIER)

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
            self._lose(error)
        except (StoreUnavailable, OutcomeUnknown) as error:
            failure = error
        except StoreError as error:
            failure = error
            if len(group) > 1:
                # One row may be to blame, so halve the group until that row stands alone.
                await self._write(group[: len(group) // 2])
                await self._write(group[len(group) // 2 :])
        for _, outcome in group:
            _settle(outcome, failure)

    async def _commit(self, changes: list[Change]) -> None:
        try:
            await self.store.commit(self.lease, changes)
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
            kept = await _was_kept(self.store, self.lease, doubt.changes)
            await self._renew()  # or what was read might be a later owner's work
        except StoreError as error:
            raise self.lost or StoreUnavailable(str(error)) from None
        self._doubt = None
        doubt.kept.set_result(kept)
        return kept

    async def _extend(self, seconds: float) -> None:
        await self.store.renew(replace(self.lease, clock=self.clock.now() + seconds), seconds)

    async def _keep_renewing(self) -> None:
        """The first renewal comes at once, so that the lease holds this owner's time."""
        failing = False
        while self.lost is None:
            try:
                await self._renew()
            except StoreError as error:
                if not failing and self.lost is None:
                    _log.warning("domain %s cannot renew its lease: %s", self.domain, error)
                failing = True
            else:
                failing = False
            await asyncio.sleep(self.seconds / 3)

    async def _renew(self, *, unless_certain: bool = False) -> None:
        if self._before_renewal is not None:
            await self._before_renewal()
        async with self._renewing:
            if self.lost is None and not (unless_certain and self.is_certain()):
                asked_at = self._loop.time()
                try:
                    await self._extend(self.seconds)
                except LeaseLost as error:
                    self._lose(error)
                if self.lost is None:
                    self._trusted_until = asked_at + self.seconds
            if self.lost is not None:
                raise LeaseLost(str(self.lost))

    def _lose(self, error: LeaseLost) -> None:
        if self.lost is None:
            self._end(error)
            if self._on_lost is not None:
                self._on_lost(error)

    def _end(self, reason: LeaseLost) -> None:
        self.lost = self.lost or reason
        self._trusted_until = float("-inf")
        for _, outcome in self._waiting:
            _settle(outcome, self.lost)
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
