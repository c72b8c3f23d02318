"""One durable actor's turns as transactions. It owns the actor's state in memory.

What is kept between turns is the bytes of the last commit. Each transaction works on a copy of its
own, so a rollback only drops that copy, and no caller ever shares an object with a later turn.
If the store cannot say what became of a write, the bytes are dropped too and are loaded again.
No turn starts or answers unless the domain's lease is certain.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final, Protocol

from msgspec.structs import replace

from unknot.actors.border import receipts
from unknot.actors.durable.scheduled import is_same_beat
from unknot.actors.durable.state import MAX_STATE_BYTES, StateType
from unknot.actors.durable.transaction import UNREAD, Transaction
from unknot.actors.kernel.call import RUNNING, Body, Call
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import current_activity, deadline_error
from unknot.core.errors import AlreadyRan, InvalidCall, StoreError, UnknotError
from unknot.core.keys import CallKey
from unknot.storage.rows import Change, Receipt, State
from unknot.storage.store import Conflict, OutcomeUnknown
from unknot.storage.writer import InDoubt, Outcome, Writer
from unknot.values import Refs, Unfit, encode, has_varying_default

_RUN_EVEN_WITHOUT_STATE: Final = ("on_stop", "restart")
"""`on_stop` must close what the instance holds. A restart begins with its back-off, without which
an actor would restart in a tight loop for as long as the store is away."""


class Storage(Protocol):
    """The domain's part of the store, as one actor uses it."""

    writer: Writer
    refs: Refs

    def decode_reply(self, handler: Handler, data: bytes) -> Any:
        """Raises `ValueError` if the data does not fit the handler's return annotation."""

    def on_calls_changed(self, earliest_due: float) -> None: ...


class ActorTransactions:
    """A durable actor's `Transactions`. `on_doubt` asks for its instance to be replaced."""

    __slots__ = (
        "_copy",
        "_data",
        "_in_doubt",
        "_joined",
        "_lock",
        "_mailbox",
        "_on_doubt",
        "_revision",
        "_type",
        "storage",
    )

    def __init__(
        self,
        mailbox: Mailbox,
        state_type: StateType,
        storage: Storage,
        on_doubt: Callable[[], None],
    ) -> None:
        self.storage = storage
        self._mailbox = mailbox
        self._type = state_type
        self._on_doubt = on_doubt
        self._data: bytes | None = None
        """The last commit's state, or None if it must be loaded."""
        self._revision = 0
        self._copy: Any = UNREAD
        """`_data` decoded, if there is a copy that no turn has been given."""
        self._joined: dict[Call, Transaction] = {}
        self._lock = asyncio.Lock()
        """Held during each load and write."""
        self._in_doubt = False

    # What the scheduler asks for.

    async def begin(self, call: Call, body: Body) -> Body:
        writer = self.storage.writer
        try:
            if not writer.lease.is_certain():
                await writer.lease.confirm()
            if self._data is None or self._lock.locked():
                await self._load()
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
        except InvalidCall as error:
            raise call.own_error(error) from None

    async def commit(self, call: Call, result: object) -> None:
        if call.expiry is not None and call.expiry.when <= call.home.time():
            raise deadline_error(call.label, started=True)  # a busy loop has kept the timer back
        transaction = self._joined[call]
        if (receipt := transaction.turns[call]) is not None:
            transaction.receipts[receipt.key] = self._final_receipt(call, result)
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
        if self._in_doubt:
            self._in_doubt = False
            self._on_doubt()

    # What the actor asks for.

    def current(self, what: str) -> tuple[Call, Transaction]:
        """The running turn and its transaction. `what` needs them, and is named in the error."""
        call = current_activity.get()
        if not isinstance(call, Call) or call.state is not RUNNING or call not in self._joined:
            raise outside_turn(what, self._mailbox.address)
        transaction = self._joined[call]
        if transaction.failure:
            raise _rolled_back(call, transaction.failure, transaction.is_unstorable)
        return call, transaction

    def state(self) -> Any:
        """The running turn's copy."""
        _, transaction = self.current("self.state")
        if transaction.state is UNREAD and transaction.forget:
            transaction.state = self._type.new()
        elif transaction.state is UNREAD:
            state, self._copy = self._copy, UNREAD
            if state is UNREAD:
                assert self._data is not None
                refs = self.storage.refs
                state = self._type.decode(self._data, refs) if self._revision else self._type.new()
            transaction.state = state
        return transaction.state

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
        async with self._lock:
            if transaction.failure:
                raise _rolled_back(call, transaction.failure, transaction.is_unstorable)
            try:
                if transaction.calls or transaction.unscheduled or transaction.forget:
                    await self._spare_pending_calls(call, transaction)
                state, copy = self._new_state(transaction)
                change = transaction.take_change(call.address, self._revision, state)
                if change is not None:
                    await self._send(change, copy)
                elif not writer.lease.is_certain():
                    await writer.lease.confirm()
            except Unfit as error:
                transaction.failure = f"its state cannot be stored: {error}"
                transaction.is_unstorable = True
                raise _rolled_back(call, transaction.failure, True) from None
            except OutcomeUnknown as error:
                transaction.failure = str(error)
                if self._data is not None:  # only a renewal of the lease is in doubt
                    raise _rolled_back(call, transaction.failure) from None
                raise _in_doubt(call, error) from None
            except StoreError as error:
                transaction.failure = str(error)
                raise _rolled_back(call, transaction.failure) from None
            except asyncio.CancelledError:
                transaction.failure = "it stopped waiting for a commit, which may yet be kept"
                raise

    async def _spare_pending_calls(self, turn: Call, transaction: Transaction) -> None:
        """Keep the beat of a call that is scheduled again, and the call that woke the actor."""
        store = self.storage.writer.store
        for call in transaction.beats():
            assert call.name is not None
            pending = await store.named_call(call.sender, call.name)
            if pending is not None and is_same_beat(call, pending):
                transaction.calls.pop(("name", call.name), None)
        if turn.kind != "hook" or turn.method != "on_start":
            return
        cause = next(self._mailbox.waiting(), None)
        if cause is not None and cause.call_key is not None and cause.call_key.kind == "call":
            pending = await store.call(cause.call_key.text)
            if pending and pending.sender == turn.address and transaction.removes(pending):
                # It gives its name and its beat up to its successor, and runs this last time.
                transaction.unscheduled |= dict.fromkeys(filter(None, [pending.name]))
                transaction.schedule(replace(pending, name=None, every=None))

    def _join(self, call: Call) -> Transaction:
        if self._joined:
            live = (each for each in self._joined.values() if not each.failure)
            transaction = next(live, None) or Transaction()
        else:
            transaction = Transaction()
        self._joined[call], transaction.turns[call] = transaction, None
        return transaction

    async def _load(self) -> None:
        writer, address = self.storage.writer, self._mailbox.address
        async with self._lock:
            if self._data is not None:
                return
            await writer.flush(address)  # an earlier instance's last commit may be under way
            stored, refs = await writer.store.state(address), self.storage.refs
            if stored is None:
                self._copy, self._data, self._revision = UNREAD, self._blank(), 0
                return
            copy, data = self._type.load(stored, refs)
            if data == stored.data or self._loads_alike(stored, copy, data):
                self._copy, self._data, self._revision = copy, data, stored.revision
            else:  # no turn may see a value that the next load would not give
                state = State(address, stored.revision + 1, self._type.version, data)
                await self._send(Change(address, stored.revision, state=state), copy)

    def _loads_alike(self, stored: State, state: Any, data: bytes) -> bool:
        if has_varying_default(state):
            return False
        return (
            stored.state_version < self._type.version
            or self._type.load(stored, self.storage.refs)[1] == data
        )

    def _blank(self) -> bytes:
        return b"" if has_varying_default(self._type.new()) else self._type.blank(self.storage.refs)

    async def _begin_keyed(self, call: Call, key: CallKey, transaction: Transaction) -> Body | None:
        """A body that answers in the handler's place, or None if the handler is to run."""
        store, handler = self.storage.writer.store, self._mailbox.handlers.calls[call.method]
        now = self.storage.writer.lease.clock.now()
        receipt = receipts.receipt_for(call, now, "partial")
        if key.kind == "call" and not call.caller and await store.call(key.text) is None:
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
            return partial(_answer, self.storage.decode_reply(handler, earlier.reply))
        except ValueError as error:
            problem = f"{call.label} has run under this key, but its reply no longer fits: {error}"
            raise AlreadyRan(problem) from None

    def _final_receipt(self, call: Call, result: object) -> Receipt:
        kind, now = receipts.key_of(call).kind, self.storage.writer.lease.clock.now()
        if kind == "call":
            return receipts.receipt_for(call, now, "done")
        try:
            reply = encode(result, self.storage.refs)
            _check_size(reply)
            self.storage.decode_reply(self._mailbox.handlers.calls[call.method], reply)
        except ValueError as error:
            if kind == "once":  # it alone promises the reply
                raise _rolled_back(call, f"`once` cannot store its reply: {error}") from None
            return receipts.receipt_for(call, now, "forgotten")
        return receipts.receipt_for(call, now, "done", reply)

    def _new_state(self, transaction: Transaction) -> tuple[State | None, Any]:
        """The state to write, if it has changed, and a copy of it. Raises `Unfit`."""
        if transaction.state is UNREAD:
            return None, UNREAD
        refs = self.storage.refs
        data = encode(transaction.state, refs)
        if data == (self._blank() if transaction.forget else self._data):
            return None, UNREAD
        _check_size(data)
        copy = self._type.decode(data, refs)  # the proof that it loads
        return State(self._mailbox.address, self._revision + 1, self._type.version, data), copy

    async def _send(self, change: Change, copy: Any) -> None:
        """Commit the change. `copy` is its state, decoded."""
        outcome = self.storage.writer.commit(change)
        if change.schedule or change.unschedule or change.forget:
            # The outbox must hear of the commit even if this turn is cancelled first.
            outcome.add_done_callback(partial(self._tell_outbox, change))
            outcome = asyncio.shield(outcome)
        try:
            failure = await outcome
        except asyncio.CancelledError:
            self._data = None  # the commit goes on, and the next load waits for it
            raise
        if failure is not None:
            if isinstance(failure, OutcomeUnknown | Conflict):
                self._in_doubt, self._data = self._data is not None, None
            raise failure.with_traceback(None)  # the whole group shares it
        if change.state is not None:
            self._data, self._revision, self._copy = change.state.data, change.state.revision, copy
        elif change.forget:
            self._data, self._revision, self._copy = self._blank(), 0, UNREAD

    def _tell_outbox(self, change: Change, _: Outcome) -> None:
        self.storage.on_calls_changed(min((each.due for each in change.schedule), default=math.inf))


def _rolled_back(call: Call, why: str, is_unstorable: bool = False) -> UnknotError:
    error = StoreError(f"{call.label} was rolled back: {why}", started=True)
    error.arose = "state" if is_unstorable else "call"
    return call.own_error(error)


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


def outside_turn(what: str, address: str) -> RuntimeError:
    return RuntimeError(
        f"{what} works only inside a turn of {address}: use it in a handler, a hook or a tick, "
        "and from background work call a handler through a ref"
    )


def _check_size(data: bytes) -> None:
    if len(data) > MAX_STATE_BYTES:
        raise Unfit(
            f"it comes to {len(data):,} bytes, and the limit is 16 MiB: "
            "trim it, or spread it over more actors"
        )


async def _answer(reply: object, /, *args: object, **kwargs: object) -> object:
    return reply
