"""A store in memory, on the loop's clock, whose delays and failures follow a seed."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Iterable, Sequence
from datetime import datetime

from msgspec.structs import replace

from unknot.storage.rows import (
    Backlog,
    Change,
    Lease,
    Receipt,
    Row,
    ScheduledCall,
    State,
    Table,
    kind_of,
)
from unknot.storage.store import Conflict, LeaseLost, OutcomeUnknown, Store, StoreUnavailable
from unknot.transport.errors import StoreError


class SimulatedStore(Store):
    """Each operation takes a `delay` from this range, half before it acts and half after.

    Until the loop's time `until`, the share `failure` of the commits fails, and the share
    `lost_ack` is applied but reported as unknown. It is made for small tests: `due` and `backlog`
    look at every call.
    """

    name = "the simulated store"

    def __init__(
        self,
        *,
        seed: int = 0,
        delay: tuple[float, float] = (0.0, 0.0),
        failure: float = 0.0,
        lost_ack: float = 0.0,
        until: float | None = None,
        shared: bool = True,
    ) -> None:
        self.is_shared = shared
        self._real_start = time.time()
        self._random = random.Random(f"store {seed}")
        self._delay = delay
        self._failure = failure
        self._lost_ack = lost_ack
        self._until = until
        self._leases: dict[str, Lease] = {}
        self._states: dict[str, State] = {}
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._calls: dict[str, ScheduledCall] = {}

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def time_of(self, moment: datetime) -> float:
        """`datetime.now()` stands still in virtual time, so only the distance from it counts."""
        return self.now() + (moment.timestamp() - self._real_start)

    async def open(self, *, create: bool = True) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        """The rows stay, as they would on a disk."""

    async def acquire(self, domain: str, holder: str, seconds: float) -> Lease:
        await self._travel()
        lease = self._leases.get(domain, Lease(domain, 0, "", self.now()))
        if lease.holder == holder or lease.expires <= self.now():
            epoch = lease.epoch + (lease.holder != holder)
            lease = self._leases[domain] = Lease(domain, epoch, holder, self.now() + seconds)
        await self._travel()
        return lease

    async def renew(self, lease: Lease, seconds: float) -> None:
        await self._travel()
        self._check_epoch(lease)
        self._leases[lease.domain] = replace(lease, expires=self.now() + seconds)
        await self._travel()

    async def commit(self, lease: Lease, changes: Sequence[Change]) -> None:
        await self._travel()
        self._check_epoch(lease)
        for change in changes:
            self._check_revision(change)
        if self._strikes(self._failure):
            # Some failures look like lost acknowledgements, so that "unknown" can mean either.
            if self._strikes(self._lost_ack):
                raise OutcomeUnknown(f"{self.name} did not acknowledge a commit")
            raise StoreUnavailable(f"{self.name} failed a commit")
        for change in changes:
            self._apply(change)
        await self._travel()
        if self._strikes(self._lost_ack):
            raise OutcomeUnknown(f"{self.name} did not acknowledge a commit")

    async def state(self, address: str) -> State | None:
        await self._travel()
        state = self._states.get(address)
        await self._travel()
        return state

    async def receipt(self, address: str, key: str) -> Receipt | None:
        await self._travel()
        receipt = self._receipts.get((address, key))
        await self._travel()
        return receipt

    async def call(self, call_id: str) -> ScheduledCall | None:
        await self._travel()
        call = self._calls.get(call_id)
        await self._travel()
        return call

    async def due(
        self, domain: str, now: float, limit: int, skip: Collection[tuple[str, str]] = ()
    ) -> tuple[list[ScheduledCall], float | None]:
        await self._travel()
        heads: dict[tuple[str, str], ScheduledCall] = {}
        for call in sorted(self._calls_of(domain), key=lambda call: (call.due, call.id)):
            if not call.dead:
                heads.setdefault((call.sender, call.target), call)
        ready = [call for pair, call in heads.items() if call.send_at <= now and pair not in skip]
        ready.sort(key=lambda call: call.send_at)
        later = min((call.send_at for call in heads.values() if call.send_at > now), default=None)
        await self._travel()
        return ready[:limit], later

    async def backlog(self, domain: str) -> dict[str, Backlog]:
        counts = Counter((kind_of(call.sender), call.dead) for call in self._calls_of(domain))
        return {kind: Backlog(counts[kind, False], counts[kind, True]) for kind, _ in counts}

    async def purge(self, domain: str, now: float, limit: int) -> int:
        expired = [
            key
            for key, receipt in self._receipts.items()
            if receipt.expires < now and receipt.address.startswith(f"{domain}/")
        ][:limit]
        for key in expired:
            del self._receipts[key]
        return len(expired)

    async def revive(self, call: ScheduledCall) -> bool:
        old = self._calls.get(call.id)
        if old is None or not old.dead:
            return False
        self._calls[call.id] = call
        return True

    async def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        calls = [((call.sender, call.id), call) for call in self._calls.values()]
        keyed: dict[Table, Iterable[tuple[tuple[str, ...], Row]]] = {
            "leases": [((domain,), lease) for domain, lease in self._leases.items()],
            "states": [((address,), state) for address, state in self._states.items()],
            "receipts": list(self._receipts.items()),
            "pending": [(key, call) for key, call in calls if not call.dead],
            "dead": [(key, call) for key, call in calls if call.dead],
        }
        for table in tables:
            if page := [row for key, row in sorted(keyed[table]) if key[0].startswith(prefix)]:
                yield page

    async def fill(self, pages: AsyncIterable[list[Row]]) -> None:
        if self._leases or self._states or self._receipts or self._calls:
            raise StoreError(f"{self.name} is not empty")
        for row in [row async for page in pages for row in page]:
            match row:
                case Lease():
                    self._leases[row.domain] = row
                case State():
                    self._states[row.address] = row
                case Receipt():
                    self._receipts[row.address, row.key] = row
                case ScheduledCall():
                    self._calls[row.id] = row

    def _check_epoch(self, lease: Lease) -> None:
        current = self._leases.get(lease.domain)
        if current is None or current.epoch != lease.epoch:
            raise LeaseLost(f"another process has taken domain {lease.domain} in {self.name}")

    def _check_revision(self, change: Change) -> None:
        state = self._states.get(change.address)
        if change.revision not in (None, state.revision if state else 0):
            raise Conflict(f"the state of {change.address} was changed by another writer")

    def _apply(self, change: Change) -> None:
        address = change.address
        if change.forget:
            self._states.pop(address, None)
        if change.state is not None:
            self._states[address] = change.state
        for receipt in change.receipts:
            self._receipts[address, receipt.key] = receipt
        if change.forget or change.unschedule:
            for call in list(self._calls.values()):
                if call.sender == address and (change.forget or call.name in change.unschedule):
                    del self._calls[call.id]
        for call in change.schedule:
            self._calls[call.id] = call
        if change.update is not None and change.update.id in self._calls:
            self._calls[change.update.id] = change.update
        if change.finish is not None:
            self._calls.pop(change.finish, None)

    def _calls_of(self, domain: str) -> list[ScheduledCall]:
        return [call for call in self._calls.values() if call.sender.startswith(f"{domain}/")]

    def _strikes(self, share: float) -> bool:
        active = self._until is None or self.now() < self._until
        return active and share > 0 and self._random.random() < share

    async def _travel(self) -> None:
        if self._delay[1]:
            await asyncio.sleep(self._random.uniform(*self._delay) / 2)
