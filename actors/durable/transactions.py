"""One durable actor's turns as transactions. It owns the table of those that are open.

No turn starts or answers unless the domain's lease is certain.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Final

from msgspec.structs import replace

from unknot.actors.border import receipts
from unknot.actors.durable.committed import LARGE_BYTES, Committed, Storage, check_size
from unknot.actors.durable.listing import MAX_LISTED
from unknot.actors.durable.scheduled import is_same_beat
from unknot.actors.durable.state import StateType
from unknot.actors.durable.transaction import UNREAD, Transaction, outside_turn, rolled_back
from unknot.actors.kernel.call import RUNNING, Body, Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import current_activity, deadline_error
from unknot.core.errors import AlreadyRan, InvalidCall, RunPaused, StoreError, UnknotError
from unknot.core.keys import CallKey
from unknot.storage.rows import Receipt, ScheduledCall, first_calls
from unknot.storage.store import OutcomeUnknown
from unknot.storage.writer import InDoubt
from unknot.values import Unfit, encode

_MAX_READ_BY_NAME: Final = 16
_RUN_EVEN_WITHOUT_STATE: Final = ("on_stop", "restart")
"""`on_stop` must close what the instance holds. A restart begins with its back-off, without which
an actor would restart in a tight loop for as long as the store is away."""


class ActorTransactions:
    """A durable actor's `Transactions`. `on_doubt` asks for its instance to be replaced."""

    __slots__ = ("_committed", "_joined", "_mailbox", "_on_doubt", "_readers", "storage")

    def __init__(
        self,
        mailbox: Mailbox,
        state_type: StateType,
        storage: Storage,
        on_doubt: Callable[[], None],
    ) -> None:
        self.storage = storage
        self._mailbox = mailbox
        self._on_doubt = on_doubt
        self._committed = Committed(mailbox.address, state_type, storage)
        self._joined: dict[Call, Transaction] = {}
        self._readers: dict[Call, Transaction] = {}

    # What the scheduler asks for.

    async def begin(self, call: Call, body: Body) -> Body:
        writer = self.storage.writer
        try:
            if not writer.lease.is_certain():
                await writer.lease.confirm()
            committed, readers = self._committed, self._mailbox.handlers.readers
            reads = call.method in readers and call.kind != "hook"
            must_wait = committed.is_deleting if reads else committed.lock.locked()
            if must_wait or committed.data is None:
                await committed.load(has_readers=bool(readers))
            if reads:
                return await self._begin_reading(call, body)
            if (desk := self._mailbox.desk) is not None:
                await desk.before_turn(call)
            if committed.needs_copy():
                await committed.make_copy()
            transaction = self._join(call)
            if call.call_key is None:
                return body
            return await self._begin_keyed(call, call.call_key, transaction) or body
        except StoreError as error:
            if call.kind == "hook" and call.method in _RUN_EVEN_WITHOUT_STATE:
                self._join(call).failure = str(error)
                return body
            # Whoever waits for the actor to start hears this, and it may have no `on_start`.
            is_start = call.kind == "hook" and call.method == "on_start"
            what = f"{call.address} was not started" if is_start else f"{call.label} was not run"
            raise call.own_error(StoreError(f"{what}: {error}")) from error.__cause__
        except (InvalidCall, RunPaused) as error:
            raise call.own_error(error) from None

    async def commit(self, call: Call, result: object) -> None:
        if call.expiry is not None and call.expiry.when <= call.home.time():
            raise deadline_error(call.label, started=True)  # a busy loop has kept the timer back
        if call in self._readers:
            await self._finish_reading(call)
            return
        transaction = self._joined[call]
        if (receipt := transaction.turns[call]) is not None:
            transaction.receipts[receipt.key] = await self._final_receipt(call, result)
        if transaction.failure or (lender := transaction.lender_of(call)) is None:
            await self._write(call, transaction)
        else:  # its work is rolled back with its lender's, and must then be undone too
            for undo in call.take_compensations():
                lender.add_compensation(undo)
        del self._joined[call], transaction.turns[call]

    def rollback(self, call: Call, error: BaseException) -> None:
        if (transaction := self._joined.pop(call, None)) is not None:
            if transaction.lender_of(call) is not None:
                transaction.mark_as_begun(call)
            elif not transaction.failure:
                transaction.failure = f"{call.label}, which it joined, failed"
            del transaction.turns[call]
        self._stop_reading(call)
        if self._committed.is_in_doubt:
            self._committed.is_in_doubt = False
            self._on_doubt()

    # What the actor asks for.

    def current(self, what: str, *, writes: bool = True) -> tuple[Call, Transaction]:
        """The running turn and its transaction. `what` needs them, and is named in any error."""
        call = current_activity.get()
        if not isinstance(call, Call) or not (
            open_ := self._joined.get(call) or self._readers.get(call)
        ):
            raise outside_turn(what, self._mailbox.address)
        return open_.check(what, self._mailbox.address, writes=writes), open_

    def state(self) -> Any:
        """The running turn's copy."""
        call, transaction = self.current("self.state", writes=False)
        committed = self._committed
        if transaction.is_reader:
            self._copy_for_reader(call, transaction)
        elif transaction.state is UNREAD:
            transaction.state = (
                committed.type.new() if transaction.forget else committed.take_copy()
            )
        if transaction.on_use is not None:
            transaction.on_use()
        if committed.tails:
            committed.join_logs(transaction)
        return transaction.state

    async def scheduled_calls(self, limit: int) -> list[ScheduledCall]:
        """The actor's `first_calls`, as they would be if the running turn committed now."""
        _, transaction = self.current("scheduled_calls()", writes=False)
        store, address = self.storage.writer.store, self._mailbox.address
        # During an early commit, the turn's calls are in neither the transaction nor the store.
        async with nullcontext() if transaction.is_reader else self._committed.lock:
            kept = await self._kept_beats(transaction)
            most_removed = len(transaction.unscheduled) + len(transaction.calls)
            stored = await store.calls_of(address, limit + most_removed)
            calls = [each for each in stored if not transaction.removes(each)]
            calls += (kept.get(each.name or "", each) for each in transaction.calls.values())
        return first_calls(calls, limit)

    def renew(self) -> None:
        self._on_doubt()

    def watch_state(self, run: Call, on_use: Callable[[], None]) -> None:
        self._joined[run].on_use = on_use

    def state_bytes(self, run: Call) -> bytes:
        """The run's state as it is now, or nothing if that cannot be stored."""
        with suppress(Unfit):
            state = self._joined[run].state
            return self._committed.type.encode(state, self.storage.refs)
        return b""

    async def commit_run(self, run: Call, receipt: Receipt, call_id: str) -> None:
        """Commit a run's work together with its end. The turn's own commit then finds nothing."""
        run.begin_commit()
        transaction = self._joined[run]
        transaction.receipts[receipt.key], transaction.finish = receipt, call_id
        await self._write(run, transaction)
        transaction.state = UNREAD

    async def commit_early(self, call: Call) -> None:
        if call.state is not RUNNING:  # its copy of the state would overwrite later turns' work
            raise outside_turn("self.commit()", self._mailbox.address)
        transaction = self._joined[call]
        for turn in transaction.turns:
            transaction.mark_as_begun(turn)
        await self._write(call, transaction)

    async def _write(self, call: Call, transaction: Transaction) -> None:
        """Commit what the transaction holds. If that fails, it is rolled back for good."""
        writer = self.storage.writer
        async with self._committed.lock:
            if transaction.failure:
                raise rolled_back(call, transaction.failure, transaction.is_unstorable)
            try:
                cancelled: Sequence[ScheduledCall] = ()
                if transaction.calls or transaction.unscheduled or transaction.forget:
                    await self._spare_pending_calls(call, transaction)
                    cancelled = await self._cancelled_by(transaction)
                forgets = transaction.forget
                if not await self._committed.write(transaction) and not writer.lease.is_certain():
                    await writer.lease.confirm()
                for each in cancelled:
                    self.storage.census.on_cancelled(each)
                if forgets and self._mailbox.desk is not None:
                    self._mailbox.desk.after_forget(call)
            except Unfit as error:
                transaction.failure = f"its state cannot be stored: {error}"
                transaction.is_unstorable = True
                raise rolled_back(call, transaction.failure, True) from None
            except OutcomeUnknown as error:
                transaction.failure = str(error)
                if self._committed.data is not None:  # only a renewal of the lease is in doubt
                    raise rolled_back(call, transaction.failure) from None
                raise _in_doubt(call, error) from None
            except StoreError as error:
                transaction.failure = str(error)
                raise rolled_back(call, transaction.failure) from None
            except asyncio.CancelledError:
                transaction.failure = "it stopped waiting for a commit, which may yet be kept"
                raise

    async def _spare_pending_calls(self, turn: Call, transaction: Transaction) -> None:
        """Keep the beat of a call that is scheduled again, and the call that woke the actor."""
        store = self.storage.writer.store
        for name in await self._kept_beats(transaction):
            transaction.calls.pop(("name", name), None)
        if turn.kind != "hook" or turn.method != "on_start":
            return
        cause = next(self._mailbox.waiting(), None)
        if cause is not None and cause.call_key is not None and cause.call_key.kind == "call":
            pending = await store.call(cause.call_key.text)
            if pending and pending.sender == turn.address and transaction.removes(pending):
                # It gives its name and its beat up to its successor, and runs this last time.
                transaction.unscheduled |= dict.fromkeys(filter(None, [pending.name]))
                transaction.schedule(replace(pending, name=None, every=None, cron=None))

    async def _cancelled_by(self, transaction: Transaction) -> list[ScheduledCall]:
        """The pending calls that its commit will remove, but for those that its own turns serve."""
        store, address = self.storage.writer.store, self._mailbox.address
        names, stored = transaction.unscheduled, list[ScheduledCall | None]()
        if transaction.forget or len(names) > _MAX_READ_BY_NAME:
            stored += await store.calls_of(address, MAX_LISTED)
        else:
            stored += [await store.named_call(address, name) for name in names]
        spared = {turn.call_key.text for turn in transaction.turns if turn.call_key is not None}
        spared.update(each.id for each in transaction.calls.values())
        pending = (each for each in stored if each and not each.dead and each.id not in spared)
        return [each for each in pending if transaction.forget or each.name in names]

    async def _kept_beats(self, transaction: Transaction) -> dict[str, ScheduledCall]:
        """By name, the pending calls that the transaction has only scheduled again."""
        kept = {}
        for call in transaction.beats():
            assert call.name is not None
            pending = await self.storage.writer.store.named_call(call.sender, call.name)
            if pending is not None and is_same_beat(call, pending):
                kept[call.name] = pending
        return kept

    def _join(self, call: Call) -> Transaction:
        if self._joined:
            live = (each for each in self._joined.values() if not each.failure)
            transaction = next(live, None) or Transaction()
        else:
            transaction = Transaction()
        self._joined[call], transaction.turns[call] = transaction, None
        return transaction

    async def _begin_reading(self, call: Call, body: Body) -> Body:
        committed = self._committed
        transaction = self._readers[call] = Transaction({call: None}, is_reader=True)
        committed.reading += call.kind != "stream"
        if len(data := committed.data or b"") > LARGE_BYTES:
            transaction.state = await committed.work_on(data, committed.decode, data, 1)
            transaction.read_from = data
        return body

    def _copy_for_reader(self, call: Call, transaction: Transaction) -> None:
        """A call keeps the commit that it first saw, and a stream moves on to each new one."""
        committed = self._committed
        if call.kind == "stream" and (ahead := committed.copy_ahead_for(transaction)) is not UNREAD:
            transaction.state, transaction.read_from = ahead, committed.data
        is_behind = call.kind == "stream" and committed.data not in (None, transaction.read_from)
        if transaction.state is UNREAD or is_behind:
            self._check_unchanged(call, transaction)
            if committed.data is None:
                raise StoreError(f"the state of {call.address} is being loaded anew: read again")
            transaction.state = committed.decode(committed.data, committed.revision)
            transaction.read_from = committed.data

    def _check_unchanged(self, call: Call, transaction: Transaction) -> None:
        if not self._committed.is_unchanged(transaction):
            problem = f"{call.label} changed the state, but is a reader, so it was not kept"
            raise RuntimeError(f"{problem}: take @reader off")

    async def _finish_reading(self, call: Call) -> None:
        transaction, lease = self._readers[call], self.storage.writer.lease
        await self._committed.work_on(
            transaction.read_from, self._check_unchanged, call, transaction
        )
        try:
            await lease.confirm()
        except StoreError as error:
            raise rolled_back(call, str(error)) from None
        self._stop_reading(call)

    def _stop_reading(self, call: Call) -> None:
        if (transaction := self._readers.pop(call, None)) is None:
            return
        if call.kind == "stream":
            self._committed.stop_copying_for(transaction)
        else:
            self._committed.reading -= 1
            if not self._committed.reading:
                self._committed.drop_unused_entries()

    async def _begin_keyed(self, call: Call, key: CallKey, transaction: Transaction) -> Body | None:
        """A body that answers in the handler's place, or None if the handler is to run."""
        store, handler = self.storage.writer.store, self._mailbox.handlers.calls[call.method]
        now = self.storage.writer.lease.clock.now()
        receipt = receipts.receipt_for(call, now, "partial")
        is_own = key.kind == "call" and call.caller_domain == call.home.name
        if is_own and await store.call(key.text) is None:
            self.storage.census.on_passed_over(key.text)
            return partial(_answer, None)  # it was unscheduled while it waited in the mailbox
        if any(each and each.key == receipt.key for each in transaction.turns.values()):
            raise InvalidCall(f"{call.label} was not run: it is a call-back with its lender's key")
        earlier = transaction.receipts.get(receipt.key)
        earlier = earlier or await store.receipt(call.address, receipt.key)
        if earlier is not None and transaction.forget:
            earlier = transaction.receipts.get(receipt.key) or earlier.forgotten()
        if earlier is None or not receipts.is_repeat(call, handler, earlier, now):
            transaction.turns[call] = receipt
            return None
        if key.kind == "call":
            return partial(_answer, None)
        try:
            return partial(_answer, await self._decode_reply(call, earlier.reply))
        except ValueError as error:
            problem = f"{call.label} has run under this key, but its reply no longer fits: {error}"
            raise AlreadyRan(problem) from None

    async def _decode_reply(self, call: Call, reply: bytes) -> object:
        handler = self._mailbox.handlers.calls[call.method]
        return await self._committed.work_on(reply, self.storage.decode_reply, handler, reply)

    async def _final_receipt(self, call: Call, result: object) -> Receipt:
        kind, now = receipts.key_of(call).kind, self.storage.writer.lease.clock.now()
        if kind == "call":
            return receipts.receipt_for(call, now, "done")
        try:
            check_size(reply := await self._committed.encode(encode, result))
            await self._decode_reply(call, reply)
        except ValueError as error:
            if kind == "once":  # it alone promises the reply
                raise rolled_back(call, f"`once` cannot store its reply: {error}") from None
            return receipts.receipt_for(call, now, "forgotten")
        return receipts.receipt_for(call, now, "done", reply)


def _in_doubt(call: Call, error: OutcomeUnknown) -> UnknotError:
    """A finished turn's compensations now wait until the store says that it lost the commit."""
    if call.state is not RUNNING:
        for undo in call.take_compensations():
            call.add_compensation(partial(_undo_if_lost, error, undo))
    unknown = (
        f"it is unknown whether {call.label} was committed: {error}. Its state is loaded afresh. "
        "Look at that, or make the call with `once` and repeat it"
    )
    return call.own_error(StoreError(unknown, started=None))


async def _undo_if_lost(doubt: OutcomeUnknown, undo: Callable[[], Awaitable[object]]) -> None:
    kept = await asyncio.shield(doubt.kept) if isinstance(doubt, InDoubt) else None
    if kept is None:
        raise StoreError(
            f"it was not run, since the commit may have been kept: {doubt}", started=None
        )
    if not kept:
        await undo()


async def _answer(reply: object, /, *args: object, **kwargs: object) -> object:
    return reply
