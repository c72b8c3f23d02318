"""A store in memory, on the loop's clock, whose delays and failures follow a seed."""

import asyncio
import heapq
import math
import random
import time
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import TypeVar

from msgspec.structs import replace

from unknot.core.address import domain_of, parse
from unknot.core.errors import StoreError
from unknot.core.shares import partition_of
from unknot.storage.rows import (
    HELD,
    PAGE_BYTES,
    PAGE_ROWS,
    RUN_KEY,
    RUN_LOGS,
    RUNS,
    Backlog,
    Change,
    Entry,
    Lease,
    Receipt,
    Room,
    Row,
    ScheduledCall,
    State,
    Table,
    first_calls,
)
from unknot.storage.store import (
    Conflict,
    LeaseLost,
    OutcomeUnknown,
    Store,
    StoreUnavailable,
    may_reshare,
)

T = TypeVar("T")


class SimulatedStore(Store):
    """Each operation takes a `delay` from this range, half before it acts and half after.

    Until the loop's time `until`, the share `failure` of the commits fails, and the share
    `lost_ack` is applied but reported as unknown.
    """

    name = "the simulated store"
    calendar_start = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
    """A Monday. It is fixed so that a seed gives one simulation, and past so that its zones are."""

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
        self._logs: defaultdict[str, defaultdict[str, dict[int, Entry]]]
        self._logs = defaultdict(lambda: defaultdict(dict))
        """By address, name and offset."""
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._expiries: defaultdict[str, list[tuple[float, str, str]]] = defaultdict(list)
        """For each domain, a heap of (expires, address, key). It keeps replaced receipts too."""
        self._calls = _Calls()

    def now(self) -> float:
        return self.elapsed()

    def elapsed(self) -> float:
        return asyncio.get_running_loop().time()

    def time_of(self, moment: datetime) -> float:
        """`datetime.now()` stands still in virtual time, so only the distance from it counts."""
        return self.now() + (moment.timestamp() - self._real_start)

    async def open(self, *, create: bool = True) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        """The rows stay, as they would on a disk."""

    async def acquire(self, domain: str, holder: str, seconds: float, lapsed: float = 0) -> Lease:
        await self._travel()
        lease = self._leases.get(domain, Lease(domain, 0, "", self.now()))
        if lease.holder == holder or lease.expires <= self.now() or lease.expires in (0, lapsed):
            epoch = lease.epoch + (lease.holder != holder)
            expires = self.now() + seconds
            lease = self._leases[domain] = Lease(domain, epoch, holder, expires, lease.clock)
        await self._travel()
        return lease

    async def renew(self, lease: Lease, seconds: float) -> None:
        await self._travel()
        self._check_epoch(lease)
        self._leases[lease.domain] = replace(lease, expires=seconds and self.now() + seconds)
        await self._travel()

    async def leases(self, domain: str) -> list[Lease]:
        rows = await self._read(lambda: list(self._leases.values()))
        return [row for row in rows if domain_of(row.domain) == domain]

    async def reshare(self, row: Lease, revoked: Sequence[Lease]) -> bool:
        await self._travel()
        if fits := may_reshare(row, revoked, self._leases.values()):
            self._leases[row.domain] = row
            for lease in revoked:
                self._leases.pop(lease.domain, None)
        await self._travel()
        return fits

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
        return await self._read(lambda: self._states.get(address))

    async def entries(self, address: str, log: str, start: int, stop: int) -> list[Entry]:
        await self._travel()
        held, page, size = self._logs[address][log], list[Entry](), 0
        start = max(start, next(iter(held), start))
        for entry in filter(None, map(held.get, range(start, min(stop, start + PAGE_ROWS)))):
            page.append(entry)
            if (size := size + len(entry.data)) >= PAGE_BYTES:
                break
        await self._travel()
        return page

    async def addresses(self, start: str, before: str, limit: int) -> list[str]:
        found = {*self._states, *(call.sender for call in self._calls.by_id.values())}
        found.update(each.address for each in self._receipts.values() if len(each.reply) > 1)
        return heapq.nsmallest(limit, (each for each in found if start <= each < before))

    async def runs(self, address: str) -> list[ScheduledCall]:
        calls = await self._read(lambda: self._calls.sent_by(address))
        return sorted((call for call in calls if call.target == RUNS), key=lambda call: call.id)

    async def resume_runs(self, node: str, partitions: frozenset[int] | None = None) -> None:
        for call in list(self._calls.by_id.values()):
            is_run = call.target == RUNS and parse(call.sender).domain == domain_of(node)
            if is_run and (call.dead or call.send_at == HELD) and _is_in(call, partitions):
                self._calls.put(replace(call, send_at=call.due, dead=False))

    async def receipt(self, address: str, key: str) -> Receipt | None:
        return await self._read(lambda: self._receipts.get((address, key)))

    async def named_call(self, sender: str, name: str) -> ScheduledCall | None:
        calls = await self._read(lambda: self._calls.sent_by(sender))
        return next((call for call in calls if call.name == name), None)

    async def calls_of(self, sender: str, limit: int) -> list[ScheduledCall]:
        calls = await self._read(lambda: self._calls.sent_by(sender))
        first = first_calls((call for call in calls if call.target != RUNS), limit)
        return [replace(call, payload=b"") for call in first]

    async def call(self, call_id: str) -> ScheduledCall | None:
        return await self._read(lambda: self._calls.by_id.get(call_id))

    async def due(
        self, domain: str, now: float, room: Room
    ) -> tuple[list[ScheduledCall], float | None]:
        return await self._read(lambda: self._calls.due(domain, now, room))

    async def backlog(self, domain: str) -> dict[str, Backlog]:
        return self._calls.backlog(domain)

    async def dead_letters(self, domain: str, limit: int) -> list[ScheduledCall]:
        dead = (call for call in self._calls.by_id.values() if call.dead)
        own = (call for call in dead if parse(call.sender).domain == domain)
        first = heapq.nsmallest(limit, own, key=lambda it: (it.target != RUNS, it.sender, it.id))
        return [replace(call, payload=b"") for call in first]

    async def purge(self, domain: str, now: float, limit: int) -> int:
        expiries, purged = self._expiries[domain], 0
        while expiries and expiries[0][0] < now and purged < limit:
            expires, address, key = heapq.heappop(expiries)
            if (receipt := self._receipts.get((address, key))) and receipt.expires == expires:
                del self._receipts[address, key]
                for log in RUN_LOGS if key.startswith(RUN_KEY) else ():
                    self._logs[address].pop(log + key, None)
                purged += 1
        return purged

    async def revive(self, call: ScheduledCall) -> bool:
        old = self._calls.by_id.get(call.id)
        if old is None or not old.dead:
            return False
        self._calls.put(call)
        return True

    async def discard(self, call: ScheduledCall) -> bool:
        old = self._calls.by_id.get(call.id)
        if old is None or not old.dead:
            return False
        self._calls.remove(call.id)
        return True

    async def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        calls = [((call.sender, call.id), call) for call in self._calls.by_id.values()]
        keyed: dict[Table, Iterable[tuple[tuple[str, ...], Row]]] = {
            "leases": [((domain,), lease) for domain, lease in self._leases.items()],
            "states": [((address,), state) for address, state in self._states.items()],
            "entries": [
                ((entry.address, entry.log, f"{entry.offset:020}"), entry)
                for logs in self._logs.values()
                for log in logs.values()
                for entry in log.values()
            ],
            "receipts": list(self._receipts.items()),
            "pending": [(key, call) for key, call in calls if not call.dead],
            "dead": [(key, call) for key, call in calls if call.dead],
        }
        for table in tables:
            if page := [row for key, row in sorted(keyed[table]) if key[0].startswith(prefix)]:
                yield page

    async def fill(self, pages: AsyncIterable[list[Row]]) -> None:
        if self._leases or self._states or self._receipts or self._calls.by_id:
            raise StoreError(f"{self.name} is not empty")
        for row in [row async for page in pages for row in page]:
            match row:
                case Lease():
                    self._leases[row.domain] = row
                case State():
                    self._states[row.address] = row
                case Entry():
                    self._logs[row.address][row.log][row.offset] = row
                case Receipt():
                    self._put_receipt(row)
                case ScheduledCall():
                    self._calls.put(row)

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
            self._logs.pop(address, None)
            for key, old in self._receipts.items():
                if old.address == address:
                    self._receipts[key] = old.forgotten()
        if change.state is not None:
            self._states[address] = change.state
        for receipt in change.receipts:
            self._put_receipt(receipt)
        if change.forget or change.unschedule:
            for call in self._calls.sent_by(address):
                if change.forget or call.name in change.unschedule:
                    self._calls.remove(call.id)
        for call in change.schedule:
            self._calls.put(call)
        if change.update is not None and change.update.id in self._calls.by_id:
            self._calls.put(change.update)
        if change.finish is not None:
            self._calls.remove(change.finish)
        for log, before in change.drops:
            held = self._logs[address][log]
            for offset in list(takewhile(before.__gt__, held)):
                del held[offset]
        for entry in change.entries:
            self._logs[address][entry.log][entry.offset] = entry

    def _put_receipt(self, receipt: Receipt) -> None:
        self._receipts[receipt.address, receipt.key] = receipt
        expiry = (receipt.expires, receipt.address, receipt.key)
        heapq.heappush(self._expiries[parse(receipt.address).domain], expiry)

    def _strikes(self, share: float) -> bool:
        active = self._until is None or self.elapsed() < self._until
        return active and share > 0 and self._random.random() < share

    async def _read(self, look: Callable[[], T]) -> T:
        await self._travel()
        found = look()
        await self._travel()
        return found

    async def _travel(self) -> None:
        if self._delay[1]:
            await asyncio.sleep(self._random.uniform(*self._delay) / 2)


class _Calls:
    """The scheduled calls, with the indexes that a real store has."""

    def __init__(self) -> None:
        self.by_id: dict[str, ScheduledCall] = {}
        self._by_sender: defaultdict[str, dict[str, ScheduledCall]] = defaultdict(dict)
        self._queues: defaultdict[tuple[str, str, bool], list[tuple[float, str]]]
        self._queues = defaultdict(list)
        """For each (sender, target), its pending messages in order, and its reminders."""
        self._heads: defaultdict[str, defaultdict[str, list[tuple[float, float, str]]]]
        self._heads = defaultdict(lambda: defaultdict(list))
        """By domain and destination, the (send_at, due, id) of each queue's head, in order."""
        self._counts: defaultdict[str, Counter[tuple[str, bool]]] = defaultdict(Counter)
        """For each domain, by the sender's kind and whether the call is dead."""

    def sent_by(self, sender: str) -> list[ScheduledCall]:
        return list(self._by_sender[sender].values())

    def put(self, call: ScheduledCall) -> None:
        self.remove(call.id)
        self.by_id[call.id] = self._by_sender[call.sender][call.id] = call
        self._counts[parse(call.sender).domain][parse(call.sender).kind, call.dead] += 1
        if not call.dead:
            with self._changing_queue(call) as queue:
                insort(queue, _rank(call))

    def remove(self, call_id: str) -> None:
        if (call := self.by_id.get(call_id)) is None:
            return
        if not call.dead:
            with self._changing_queue(call) as queue:
                del queue[bisect_left(queue, _rank(call))]
        self._counts[parse(call.sender).domain][parse(call.sender).kind, call.dead] -= 1
        del self.by_id[call_id], self._by_sender[call.sender][call_id]

    def due(self, domain: str, now: float, room: Room) -> tuple[list[ScheduledCall], float | None]:
        found: list[ScheduledCall] = []
        later: list[float] = []
        for destination, heads in self._heads[domain].items():
            count = bisect_right(heads, (now, math.inf))
            calls = (self.by_id[call_id] for _, _, call_id in islice(heads, count))
            own = (call for call in calls if _is_in(call, room.partitions))
            free = (call for call in own if (call.sender, call.target) not in room.taken)
            found += islice(free, room.destinations.get(destination, room.each))
            rest = (self.by_id[heads[at][2]] for at in range(count, len(heads)))
            later += islice((call.send_at for call in rest if _is_in(call, room.partitions)), 1)
        found.sort(key=_head_entry)
        return found[: room.total], min(later, default=None)

    def backlog(self, domain: str) -> dict[str, Backlog]:
        counts = +self._counts[domain]  # without the zeros
        return {kind: Backlog(counts[kind, False], counts[kind, True]) for kind, _ in counts}

    @contextmanager
    def _changing_queue(self, call: ScheduledCall) -> Iterator[list[tuple[float, str]]]:
        """The call's part of its queue. The queue's head is found anew afterwards."""
        heads = self._heads[parse(call.sender).domain][call.destination]
        if (head := self._head_beside(call)) is not None:
            del heads[bisect_left(heads, _head_entry(head))]
        yield self._queues[call.sender, call.target, call.reminder]
        if (head := self._head_beside(call)) is not None:
            insort(heads, _head_entry(head))

    def _head_beside(self, call: ScheduledCall) -> ScheduledCall | None:
        parts = (self._queues[call.sender, call.target, reminder] for reminder in (False, True))
        firsts = (self.by_id[part[0][1]] for part in parts if part)
        return min(firsts, key=lambda first: (first.place, first.id), default=None)


def _is_in(call: ScheduledCall, partitions: frozenset[int] | None) -> bool:
    return partitions is None or partition_of(call.sender) in partitions


def _rank(call: ScheduledCall) -> tuple[float, str]:
    return call.place if call.reminder else call.due, call.id


def _head_entry(call: ScheduledCall) -> tuple[float, float, str]:
    return call.send_at, call.due, call.id
