"""One durable actor's last commit, which this owns in memory, and the way to the next.

What is kept is bytes. Each turn works on a copy of its own, so a rollback only drops that copy, and
no caller ever shares an object with a later turn. If the store cannot say what became of a write,
the bytes are dropped too and are loaded again.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Final, Protocol, TypeVar

from msgspec.structs import replace

from unknot.actors.durable.census import Census
from unknot.actors.durable.entries import ALL, Tail, pages
from unknot.actors.durable.log import Log
from unknot.actors.durable.state import MAX_STATE_BYTES, StateType
from unknot.actors.durable.transaction import UNREAD, Transaction
from unknot.actors.kernel.handlers import Handler
from unknot.core.errors import InvalidCall, StoreError
from unknot.core.keys import KEPT_SECONDS
from unknot.core.tables import remember
from unknot.storage.rows import PAGE_ROWS, Change, Entry, Receipt, State
from unknot.storage.store import Conflict, OutcomeUnknown
from unknot.storage.writer import Outcome, Writer
from unknot.values import Refs, TooMany, Unfit, encode, to_json

T = TypeVar("T")

LARGE_BYTES: Final = 1024**2
"""A value of this size is worked on in a thread, so that the lease is still renewed."""
_MANY_ITEMS: Final = 5_000
"""A value with this many items that are not plain data counts as large, before its size is
known."""
_COPIES_AHEAD: Final = 4
"""For how many streams a commit copies a large state."""
_OFFSETS_KEY: Final = "logs"
"""The key of the receipt in which a forgotten actor keeps the next offset of its logs."""


class Storage(Protocol):
    """The domain's part of the store, as one actor uses it."""

    writer: Writer
    refs: Refs
    census: Census

    def decode_reply(self, handler: Handler, data: bytes) -> Any:
        """Raises `ValueError` if the data does not fit the handler's return annotation."""

    def on_calls_changed(self, earliest_due: float) -> None: ...

    def on_large_state(self, state: State) -> None: ...


class Committed:
    __slots__ = (
        "_ahead",
        "_copy",
        "_unused_logs",
        "address",
        "data",
        "is_deleting",
        "is_in_doubt",
        "lock",
        "reading",
        "revision",
        "storage",
        "tails",
        "type",
    )

    def __init__(self, address: str, state_type: StateType, storage: Storage) -> None:
        self.address = address
        self.type = state_type
        self.storage = storage
        self.data: bytes | None = None
        """The state, or None if it must be loaded."""
        self.revision = 0
        self._copy: Any = UNREAD
        """`data` decoded, if there is a copy that no turn has been given."""
        self._ahead: dict[Transaction, tuple[bytes, Any] | None] = {}
        """The streams that have lately used the state, each with any large copy made for it."""
        self.tails: dict[str, Tail] = {}
        """By the field that the log is in."""
        self._unused_logs: dict[str, int] = {}
        """For some logs, the offset before which their entries are still to be deleted."""
        self.reading = 0
        """How many readers' calls are open. The entries that they can see are not deleted."""
        self.lock = asyncio.Lock()
        """Held during each load and write."""
        self.is_deleting = False
        """Whether a write that deletes entries is under way. A new reader waits for that."""
        self.is_in_doubt = False
        """Set when a write has left the instance's own memory in doubt."""

    # Reading.

    async def load(self, *, has_readers: bool) -> None:
        writer, refs = self.storage.writer, self.storage.refs
        async with self.lock:
            if self.data is not None:
                return
            await writer.flush(self.address)  # an earlier instance's commit may be under way
            if (stored := await writer.store.state(self.address)) is None:
                state, data = self.type.new(), self.type.blank(refs)
                is_settled, self.revision = bool(data) or not has_readers, 0
            else:
                state, data = await self.work_on(stored.data, self.type.load, stored, refs)
                check = partial(self.type.loads_alike, stored, state, data, refs)
                is_settled, self.revision = await self.work_on(data, check), stored.revision
                if stored.state_version < self.type.version:
                    self._note_unused_logs(stored, state)
            self._move_tails(state, ())
            if is_settled and not any(_has_new(log) for _, log in self.logs_of(state)):
                self.data, self._copy = data, state if stored else UNREAD
            else:  # no turn may see a value, or an offset, that the next load would not give
                transaction = Transaction(state=state)
                try:
                    await self.work_on(stored.data if stored else None, self.join_logs, transaction)
                    await self.write(transaction)
                except Unfit as error:
                    raise StoreError(f"its state cannot be stored anew: {error}") from None

    def needs_copy(self) -> bool:
        return self._copy is UNREAD and len(self.data or b"") > LARGE_BYTES

    async def make_copy(self) -> None:
        """Decode a large state now, since `self.state` could do it only on the loop."""
        if (data := self.data) is not None:
            copy = await self.work_on(data, self.type.decode, data, self.storage.refs)
            self._copy = copy if data is self.data else self._copy

    def take_copy(self) -> Any:
        state, self._copy = self._copy, UNREAD
        return self.decode(self.data, self.revision) if state is UNREAD else state

    def decode(self, data: bytes | None, revision: int) -> Any:
        assert data is not None
        return self.type.decode(data, self.storage.refs) if revision else self.type.new()

    def copy_ahead_for(self, stream: Transaction) -> Any:
        """Its copy of the last commit, or `UNREAD` if none was made. It gets one of the next."""
        ahead = self._ahead.get(stream)
        is_due = ahead is not None and ahead[0] is self.data
        remember(self._ahead, stream, None if is_due else ahead, _COPIES_AHEAD)
        return ahead[1] if ahead and is_due else UNREAD

    def stop_copying_for(self, stream: Transaction) -> None:
        self._ahead.pop(stream, None)

    def is_unchanged(self, reader: Transaction) -> bool:
        if reader.state is UNREAD or not reader.read_from:
            return True
        with suppress(Unfit):
            return self.type.encode(reader.state, self.storage.refs) == reader.read_from
        return False

    async def _copy_ahead(self, data: bytes) -> None:
        """A stream moves on to this commit in `self.state`, which could decode only on the loop."""
        for stream, unused in list(self._ahead.items()):
            if unused or not await self.work_on(stream.read_from, self.is_unchanged, stream):
                self.stop_copying_for(stream)
                continue
            copy = await self.work_on(data, self.type.decode, data, self.storage.refs)
            if stream in self._ahead:
                self._ahead[stream] = data, copy

    def logs_of(self, state: Any) -> Iterator[tuple[str, Log[Any]]]:
        for field in self.type.logs:
            if not isinstance(log := getattr(state, field, None), Log):
                raise Unfit(f"its field {field} holds no Log: write `Log(entries)`")
            yield field, log

    def join_logs(self, transaction: Transaction) -> None:
        """Let the logs in its state reach the store."""
        for field in self.type.logs:
            if isinstance(log := getattr(transaction.state, field, None), Log):
                log.__unknot_join__(_LogAccess(self, field, transaction))

    async def read(self, field: str, name: str, offsets: range, new: list[bytes]) -> list[Any]:
        """A log's stored entries at `offsets`, and then the `new` ones, decoded."""
        values: list[Any] = []
        async for page in pages(self.storage.writer.store, self.address, name, offsets):
            values += await self.decode_entries(field, page)
        for start in range(0, len(new), PAGE_ROWS):
            if start:
                await asyncio.sleep(0)
            datas, version = new[start : start + PAGE_ROWS], self.type.version
            page = [Entry(self.address, name, 0, version, data) for data in datas]
            values += await self.decode_entries(field, page)
        return values

    async def decode_entries(self, field: str, page: list[Entry]) -> list[Any]:
        size = sum(len(entry.data) for entry in page)
        return await self.work_on(size, self.type.load_entries, field, page, self.storage.refs)

    async def work_on(self, data: bytes | int | None, work: Callable[..., T], *args: object) -> T:
        """Call `work`, on a thread if `data`, or that many bytes, is large."""
        size = data if isinstance(data, int) else len(data or b"")
        if size > LARGE_BYTES and self.storage.writer.store.is_shared:
            return await asyncio.to_thread(work, *args)
        return work(*args)

    # Writing.

    async def encode(
        self, encode: Callable[..., bytes], value: object, was: bytes | None = None
    ) -> bytes:
        """Encode it on a thread if it `was` large, or turns out to be."""
        if len(was or b"") <= LARGE_BYTES:
            try:
                return encode(value, self.storage.refs, items=_MANY_ITEMS)
            except TooMany:
                pass
        return await self.work_on(MAX_STATE_BYTES, encode, value, self.storage.refs)

    async def write(self, transaction: Transaction) -> bool:
        """Commit what the transaction holds, under `lock`. False if that is nothing.

        Raises `Unfit` if its state cannot be stored, and `StoreError`.
        """
        state, refs = transaction.state, self.storage.refs
        stored, copy = None, UNREAD
        entries = await self._take_entries(transaction) if self.tails else ()
        if state is not UNREAD:
            data = await self.encode(self.type.encode, state, self.data)
            if data != (self.type.blank(refs) if transaction.forget else self.data):
                if len(data) <= LARGE_BYTES:
                    copy = self.type.decode(data, refs)  # proves that it loads
                else:
                    check_size(data)
                    copy = await self.work_on(data, self.type.decode, data, refs)
                    await self._copy_ahead(data)
                stored = State(self.address, self.revision + 1, self.type.version, data)
        if (change := transaction.take_change(self.address, self.revision, stored)) is None:
            return False
        if stored is not None and (self.tails or self._unused_logs):
            change.entries += entries
            change.drops = self._drops_for(copy, change.forget)
        await self._send(change, copy)
        return True

    def drop_unused_entries(self) -> None:
        """For when the last reader's call has ended. It needs no answer, and may be repeated."""
        drops = tuple((log, end) for log, end in self._unused_logs.items() if end != ALL)
        if drops and not self.lock.locked() and self.data is not None:
            self._unused_logs = {log: ALL for log, end in self._unused_logs.items() if end == ALL}
            self.storage.writer.commit(Change(self.address, drops=drops))

    async def _take_entries(self, transaction: Transaction) -> tuple[Entry, ...]:
        """Give each log of the new state a name, and take its new entries."""
        writer, start = self.storage.writer, None
        if transaction.forget and any(tail.name for tail in self.tails.values()):
            start = max(tail.offsets.stop for tail in self.tails.values())
            expires = writer.lease.clock.now() + KEPT_SECONDS["call"]
            receipt = Receipt(self.address, _OFFSETS_KEY, str(start), b"", expires)
            transaction.receipts[_OFFSETS_KEY] = receipt
        if transaction.state is UNREAD:
            return ()
        logs = dict(self.logs_of(transaction.state))
        is_long = any(len(log) > _MANY_ITEMS and not log.handle()[0] for log in logs.values())
        await self.work_on(MAX_STATE_BYTES if is_long else 0, self.join_logs, transaction)
        if len(set(map(id, logs.values()))) < len(logs):
            raise Unfit("two of its fields hold the same Log: give each its own")
        names = {log.handle()[0] for log in logs.values()}
        entries: list[Entry] = []
        for field, log in logs.items():
            tail = self.tails[field]
            is_heir = tail.name and tail.name not in names and not transaction.forget
            if not log.handle()[0] and is_heir:
                log.__unknot_place__(tail.name, tail.offsets.stop)
            elif not log.handle()[0] and (len(log) or log.handle()[2] > 1):
                if start is None:
                    kept = await writer.store.receipt(self.address, _OFFSETS_KEY)
                    start = int(kept.fingerprint) if kept else 1
                taken = {*names, *self._unused_logs, *(each.name for each in self.tails.values())}
                is_free = transaction.forget or field not in taken
                name = field if is_free else f"{field} {self.revision}"
                log.__unknot_place__(name, max(start, tail.offsets.stop))
            names.add(name := log.handle()[0])
            version = self.type.version
            entries += (
                Entry(self.address, name, at, version, data) for at, data in log.__unknot_take__()
            )
        return tuple(entries)

    def _drops_for(self, state: Any, forgets: bool) -> tuple[tuple[str, int], ...]:
        """The entries to delete with the commit of this state: each log, and up to where."""
        firsts = dict(log.handle()[:2] for _, log in self.logs_of(state))
        drops = {} if forgets else dict(self._unused_logs)
        for tail in () if forgets else self.tails.values():
            first = firsts.get(tail.name, tail.offsets.stop)
            if tail.name and first > tail.offsets.start:
                drops[tail.name] = first
        return tuple(drops.items())

    def _note_unused_logs(self, stored: State, state: Any) -> None:
        """A migration may have left some out."""
        if b"log" in stored.data and isinstance(fields := to_json(stored.data), dict):
            before = (
                each["$log"][0]
                for each in fields.values()
                if isinstance(each, dict) and "$log" in each
            )
            kept = {"", *(log.handle()[0] for _, log in self.logs_of(state))}
            self._unused_logs = {name: ALL for name in before if name not in kept}

    async def _send(self, change: Change, copy: Any) -> None:
        """`copy` is the change's state, decoded."""
        sent = replace(change, drops=()) if self.reading and change.drops else change
        outcome = self.storage.writer.commit(sent)
        if not (self.tails or change.schedule or change.unschedule or change.forget):
            awaited = outcome
        else:  # followers and the outbox must hear of the commit even if this turn is cancelled
            awaited = asyncio.shield(outcome)
        put_off = {} if sent is change else dict(change.drops)
        self.is_deleting = bool(sent.drops or sent.forget)
        try:
            failure = await awaited
        except asyncio.CancelledError:
            self.data = None  # the commit goes on, and the next load waits for it
            if awaited is outcome:
                self.is_deleting = False
            else:
                outcome.add_done_callback(partial(self._take_outcome, change, copy, put_off))
            raise
        self._take_outcome(change, copy, put_off, outcome)
        if failure is not None:
            raise failure.with_traceback(None)  # the whole group shares it

    def _take_outcome(
        self, change: Change, copy: Any, put_off: dict[str, int], outcome: Outcome
    ) -> None:
        self.is_deleting = False
        if change.schedule or change.unschedule or change.forget:
            earliest = min((each.send_at for each in change.schedule), default=math.inf)
            self.storage.on_calls_changed(earliest)
        if (failure := outcome.result()) is not None:
            if isinstance(failure, OutcomeUnknown | Conflict):
                self.is_in_doubt, self.data = self.data is not None, None
        elif (state := change.state) is not None:
            self.data, self.revision, self._copy = state.data, state.revision, copy
            self._unused_logs = put_off
            if self.tails:
                self._move_tails(copy, change.entries)
            if len(state.data) > LARGE_BYTES:
                self.storage.on_large_state(state)
        elif change.forget:
            self.data, self.revision, self._copy = self.type.blank(self.storage.refs), 0, UNREAD
            self._unused_logs = {}
            for tail in self.tails.values():
                tail.move("", range(1, 1))

    def _move_tails(self, state: Any, added: tuple[Entry, ...]) -> None:
        for field, log in self.logs_of(state):
            name, first, end = log.handle()
            if field in self.tails:
                self.tails[field].move(name, range(first, end), added)
            else:
                store = self.storage.writer.store
                self.tails[field] = Tail(store, self.address, name, range(first, end))


class _LogAccess:
    """One field's log, as the turns of one transaction may use it."""

    __slots__ = ("_committed", "_field", "_transaction")

    def __init__(self, committed: Committed, field: str, transaction: Transaction) -> None:
        self._committed, self._field, self._transaction = committed, field, transaction

    def check(self, what: str, *, writes: bool) -> None:
        self._transaction.check(what, self._committed.address, writes=writes)

    def encode(self, values: Iterable[object]) -> list[bytes]:
        committed, transaction = self._committed, self._transaction
        refs, before = committed.storage.refs, transaction.added_bytes
        datas: list[bytes] = []
        try:
            for value in values:
                check_size(data := encode(value, refs))
                transaction.count_bytes(len(data))
                datas.append(data)
            for start in range(0, len(datas), PAGE_ROWS):  # proves that they load
                committed.type.logs[self._field].decode_all(datas[start : start + PAGE_ROWS], refs)
        except (Unfit, InvalidCall) as error:
            transaction.added_bytes = before
            raise InvalidCall(f"the entry was not added to {self._field}: {error}") from None
        return datas

    async def read(self, name: str, offsets: range, new: list[bytes]) -> list[Any]:
        if not self._transaction.is_reader:
            async with self._committed.lock:  # an early commit may be writing them
                pass
        return await self._committed.read(self._field, name, offsets, new)

    async def follow(self, after: int) -> AsyncIterator[tuple[int, Any]]:
        self.check("log.follow()", writes=False)
        if not self._transaction.is_reader:
            raise RuntimeError(
                "log.follow() would wait in the slot for entries that only a later turn can add: "
                "mark the handler with @reader"
            )
        async with aclosing(self._committed.tails[self._field].follow(after)) as entries:
            async for entry in entries:
                (value,) = await self._committed.decode_entries(self._field, [entry])
                yield entry.offset, value


def _has_new(log: Log[Any]) -> bool:
    _, first, end = log.handle()
    return bool(len(log) > end - first)


def check_size(data: bytes) -> None:
    if len(data) > MAX_STATE_BYTES:
        raise Unfit(
            f"it comes to {len(data):,} bytes, and the limit is 16 MiB: "
            "keep what grows in a Log, or spread it over more actors"
        )
