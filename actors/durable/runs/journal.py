"""One run's two logs, its records and its feed. It owns their ends, and what they hold in memory.

Entries are written in order, and all that has been added goes in one commit.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from fractions import Fraction
from typing import Final

from unknot.actors.durable.entries import ALL, Tail
from unknot.actors.durable.runs.records import (
    CancelAsked,
    Item,
    Outcome,
    Record,
    Retraction,
    Signal,
    Spent,
    Timer,
    digest_of,
    pack,
    read_item,
    read_record,
)
from unknot.actors.kernel.patience import PATIENCE_SECONDS, next_pause
from unknot.core.errors import InvalidCall, StoreError
from unknot.policies.budget import BudgetAccount
from unknot.storage.rows import MAX_BATCH_BYTES, RUN_LOGS, Change, Entry, batch_length
from unknot.storage.store import LeaseLost, Store
from unknot.storage.writer import Writer

MAX_RECORDS: Final = 100_000
MAX_SIGNALS: Final = 10_000
MAX_ITEMS: Final = 1_000_000
MAX_BYTES: Final = 1024**3
"""The most in both logs together. A replay holds the records in memory until it has passed them."""
STEPS, FEED = RUN_LOGS


class Journal:
    """One run's records and its feed.

    `key` is that of the run's receipt. `flush_soon` sees to it that `flush` is awaited.
    """

    def __init__(
        self, writer: Writer, address: str, key: str, flush_soon: Callable[[], None]
    ) -> None:
        self._writer = writer
        self._address = address
        self._steps, self._feed = STEPS + key, FEED + key
        self.flush_soon = flush_soon
        self.records = self.items = self._written = self._bytes = 0
        self.tail = Tail(writer.store, address, self._feed, range(1, 1))
        self.outcomes: dict[str, tuple[int, Outcome]] = {}
        """Those that the replay has yet to reach, each with its offset."""
        self.timers: dict[str, float] = {}
        self.signals: defaultdict[str, deque[Signal]] = defaultdict(deque)
        """By name, those that no wait has taken."""
        self.is_cancel_due = False
        """Whether a cancel has been asked for, and no step or wait has yet raised it."""
        self.was_cancelled = False
        self.retracted: set[int] = set()
        self.budget: BudgetAccount | None = None
        self._spent = Fraction()
        self._ids: set[str] = set()
        self._emitted: Counter[bytes] = Counter()
        """By content, the items from outside any step that the replay has yet to reach."""
        self._emitted_in: dict[str, list[int]] = {}
        """The offsets of the items of each step that had not ended."""
        self._unwritten: deque[Entry] = deque()
        self._unwritten_bytes = 0
        self._writing = asyncio.Lock()

    async def load(self) -> None:
        store, taken = self._writer.store, set()
        for record in (records := await read_records(store, self._address, self._steps)):
            self.records += 1
            self._bytes += len(getattr(record, "data", b""))
            self._note(record)
            if isinstance(record, Outcome):
                self.outcomes[record.key] = self.records, record
                taken.add(record.signal)
        for record in records:
            if isinstance(record, Signal) and record.id not in taken:
                self.signals[record.name].append(record)
        while page := await store.entries(self._address, self._feed, self.items + 1, ALL):
            for entry in page:
                self._note_item(entry)
        self._written = self.records + self.items
        self.tail.move(self._feed, range(1, self.items + 1))

    def use_budget(self, limit: float, name: str) -> BudgetAccount:
        """The run's own budget, less what earlier processes have spent of it."""
        self.budget = BudgetAccount(limit, on_spend=self.flush_soon)
        self.budget.name, self.budget.spent = name, self._spent
        return self.budget

    # Adding. Nothing is stored until `flush`.

    def check_room(self) -> None:
        if self.records >= MAX_RECORDS or self._bytes >= MAX_BYTES:
            raise InvalidCall(
                f"a run holds {MAX_RECORDS:,} steps and waits, and {MAX_BYTES >> 30} GiB: "
                "give the rest of the work to another run"
            )

    def add(self, record: Record) -> None:
        self.records += 1
        self._note(record)
        self._append(self._steps, self.records, pack(record))

    def add_once(self, record: Signal | CancelAsked) -> None:
        """What comes from outside may come twice."""
        if record.id in self._ids:
            return
        if isinstance(record, Signal):
            if len(self._ids) >= MAX_SIGNALS:
                raise InvalidCall(f"a run takes {MAX_SIGNALS:,} signals, and this one has had them")
            self.check_room()
            self.signals[record.name].append(record)
        self.add(record)

    def emit(self, data: bytes, step: str) -> None:
        if not step and self._emitted and self._emitted[digest := digest_of(data)]:
            self._emitted[digest] -= 1
            return
        if self.items >= MAX_ITEMS or self._bytes >= MAX_BYTES:
            raise InvalidCall(
                f"a run's feed holds {MAX_ITEMS:,} items, and {MAX_BYTES >> 30} GiB: "
                "emit fewer, or give the rest of the work to another run"
            )
        self._add_item(Item(data, step))

    def retract(self, step: str) -> None:
        """The step is about to run. Take back what it emitted in an earlier process."""
        if offsets := [at for at in self._emitted_in.pop(step, ()) if at not in self.retracted]:
            self.retracted.update(offsets)
            self._add_item(Retraction(offsets))

    # Writing.

    def is_behind(self) -> bool:
        """Whether so much is unwritten that whoever adds more should wait."""
        return self._unwritten_bytes > MAX_BATCH_BYTES // 8 or len(self._unwritten) > 5000

    async def flush(self) -> None:
        """Return when all that has been added is stored. Raises `StoreError`."""
        if self.budget is not None and self.budget.spent != self._spent:
            self.add(Spent(str(self.budget.spent)))
        if not self._unwritten:
            return
        added = self.records + self.items
        async with self._writing:
            while self._written < added:
                count = batch_length(len(entry.data) for entry in self._unwritten)
                batch = tuple(self._unwritten)[:count]
                await persist(self._writer, Change(self._address, entries=batch))
                for _ in batch:
                    self._unwritten_bytes -= len(self._unwritten.popleft().data)
                self._written += count
                self._show(batch)

    def _show(self, batch: tuple[Entry, ...]) -> None:
        if items := [entry for entry in batch if entry.log == self._feed]:
            self.tail.move(self._feed, range(1, items[-1].offset + 1), items)

    def _add_item(self, item: Item | Retraction) -> None:
        self.items += 1
        self._append(self._feed, self.items, pack(item))
        self.flush_soon()

    def _append(self, log: str, offset: int, data: bytes) -> None:
        self._unwritten.append(Entry(self._address, log, offset, 1, data))
        self._unwritten_bytes += len(data)
        self._bytes += len(data)

    def _note(self, record: Record) -> None:
        if isinstance(record, Outcome):
            self.is_cancel_due &= record.kind != "cancelled"
        elif isinstance(record, Timer):
            self.timers[record.key] = record.until
        elif isinstance(record, Spent):
            self._spent = Fraction(record.total)
        else:
            self._ids.add(record.id)
            if isinstance(record, CancelAsked):
                self.is_cancel_due = self.was_cancelled = True

    def _note_item(self, entry: Entry) -> None:
        self.items, self._bytes = entry.offset, self._bytes + len(entry.data)
        if isinstance(item := read_item(entry.data), Retraction):
            self.retracted.update(item.offsets)
        elif not item.step:
            self._emitted[digest_of(item.data)] += 1
        elif item.step not in self.outcomes or self.outcomes[item.step][1].kind == "left":
            self._emitted_in.setdefault(item.step, []).append(entry.offset)


async def read_records(store: Store, address: str, log: str) -> list[Record]:
    records: list[Record] = []
    while page := await store.entries(address, log, len(records) + 1, ALL):
        records += (read_record(entry.data) for entry in page)
    return records


async def persist(writer: Writer, change: Change) -> None:
    """Commit a change that does no harm if it is applied twice, through an outage of the store."""
    loop, since = asyncio.get_running_loop(), None
    while (failure := await writer.commit(change)) is not None:
        since = loop.time() if since is None else since
        if isinstance(failure, LeaseLost) or loop.time() - since > PATIENCE_SECONDS:
            raise StoreError(str(failure), started=None)
        await asyncio.sleep(next_pause(loop.time() - since, longest=1.0))
