"""One durable actor's turns as transactions. It owns the actor's state in memory.

What is kept between turns is the bytes of the last commit. Each transaction works on a copy of its
own, so a rollback only drops that copy, and no caller ever shares an object with a later turn.
When a write's outcome is not known, the bytes are dropped too and the next turn loads them again.
No turn starts or answers unless the domain's lease is certain.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final, Protocol

from msgspec import Struct
from msgspec.structs import replace

from unknot.actors.durable import receipts
from unknot.actors.durable.state import MAX_STATE_BYTES, StateType
from unknot.actors.kernel.call import RUNNING, Body, Call
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import current_activity, deadline_error
from unknot.actors.values import Refs, Unfit, encode
from unknot.storage.ownership import Outcome, Ownership
from unknot.storage.rows import Change, Receipt, ScheduledCall, State
from unknot.storage.store import Conflict, OutcomeUnknown
from unknot.transport.errors import InvalidCall, StoreError, UnknotError
from unknot.transport.workload import Once

MAX_CALLS_PER_COMMIT: Final = 10_000

_UNREAD: Final = object()
_RUN_EVEN_WITHOUT_STATE: Final = ("on_stop", "restart")
"""`on_stop` must close what the instance holds. A restart begins with its back-off, without which
an actor would restart in a tight loop for as long as the store is away."""


class Storage(Protocol):
    """The domain's part of the store, as one actor uses it."""

    ownership: Ownership
    refs: Refs

    def decode_reply(self, handler: Handler, data: bytes) -> Any:
        """Raises `ValueError` if the data does not fit the handler's return annotation."""

    def on_calls_changed(self, earliest_due: float) -> None: ...


class Transaction(Struct, eq=False):
    """What a turn, and the call-backs that join it, have done since the last commit."""

    turns: dict[Call, Receipt | None] = {}
    """In the order in which they began, each with the receipt that it is to leave."""
    state: Any = _UNREAD
    failure: str = ""
    """Why it has been rolled back, if it has. Turns that still run in it can then only fail."""
    forget: bool = False
    receipts: dict[str, Receipt] = {}
    unscheduled: dict[str, None] = {}
    calls: dict[tuple[str, str], ScheduledCall] = {}

    def clear(self) -> None:
        self.forget, self.receipts, self.unscheduled, self.calls = False, {}, {}, {}

    def schedule(self, call: ScheduledCall) -> None:
        if call.name is not None:
            self.unschedule(call.name)
        if len(self.calls) >= MAX_CALLS_PER_COMMIT:
            raise InvalidCall(
                f"{call.sender} has scheduled {MAX_CALLS_PER_COMMIT:,} calls since its last "
                "commit, which is the limit: `await self.commit()` first"
            )
        self.calls[("id", call.id) if call.name is None else ("name", call.name)] = call

    def unschedule(self, name: str) -> None:
        self.unscheduled[name] = None
        self.calls.pop(("name", name), None)

    def forget_all(self) -> None:
        self.forget = True
        self.calls.clear()

    def has_host_for(self, call: Call) -> bool:
        """Whether an earlier turn still runs, and so will decide the fate of this one's work."""
        for turn in self.turns:
            if turn is call:
                break
            if turn.state is RUNNING:
                return True
        return False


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
        self._copy: Any = _UNREAD
        """`_data` decoded, if there is a copy that no turn has been given."""
        self._joined: dict[Call, Transaction] = {}
        self._lock = asyncio.Lock()
        """Held during each load and write."""
        self._in_doubt = False

    # What the scheduler asks for.

    async def begin(self, call: Call, body: Body) -> Body:
        ownership = self.storage.ownership
        try:
            if not ownership.is_certain():
                await ownership.confirm()
            if self._data is None or self._lock.locked():
                await self._load()
            transaction = self._join(call)
            if call.once is None:
                return body
            return await self._begin_once(call, call.once, transaction) or body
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
            transaction.receipts[receipt.key] = self._with_reply(call, receipt, result)
        if transaction.failure or not transaction.has_host_for(call):
            await self._write(call, transaction)
        del self._joined[call], transaction.turns[call]

    def rollback(self, call: Call, error: BaseException) -> None:
        if (transaction := self._joined.pop(call, None)) is not None:
            if not transaction.has_host_for(call):
                transaction.failure = (
                    transaction.failure or f"{call.label}, which it joined, failed"
                )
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
            raise self._rolled_back(call, transaction.failure)
        return call, transaction

    def state(self) -> Any:
        """The running turn's copy."""
        _, transaction = self.current("self.state")
        if transaction.state is _UNREAD:
            state, self._copy = self._copy, _UNREAD
            if state is _UNREAD:
                assert self._data is not None
                refs = self.storage.refs
                state = self._type.decode(self._data, refs) if self._revision else self._type.new()
            transaction.state = state
        return transaction.state

    async def commit_early(self, call: Call) -> None:
        if call.state is not RUNNING:  # its copy of the state would overwrite later turns' work
            raise outside_turn("self.commit()", self._mailbox.address)
        await self._write(call, self._joined[call])

    async def _write(self, call: Call, transaction: Transaction) -> None:
        """Commit what the transaction holds. If that fails, it is rolled back for good."""
        ownership = self.storage.ownership
        async with self._lock:
            if transaction.failure:
                raise self._rolled_back(call, transaction.failure)
            try:
                change, copy = self._take_change(transaction)
                if change is not None:
                    self._take_outcome(await self._send(change), change, copy)
                elif not ownership.is_certain():
                    await ownership.confirm()
            except StoreError as error:
                transaction.failure = str(error)
                if self._data is None and isinstance(error, OutcomeUnknown):
                    unknown = (
                        f"it is unknown whether {call.label} was committed: {error}. Its state is "
                        "loaded afresh. Look at that, or make the call with `once` and repeat it"
                    )
                    raise call.own_error(StoreError(unknown, started=None)) from None
                raise self._rolled_back(call, transaction.failure) from None
            except asyncio.CancelledError:
                if change is not None:
                    self._data = None  # the commit goes on, and the next load waits for it
                transaction.failure = "it stopped waiting for a commit, which may yet be kept"
                raise

    def _join(self, call: Call) -> Transaction:
        if self._joined:
            live = (each for each in self._joined.values() if not each.failure)
            transaction = next(live, None) or Transaction()
        else:
            transaction = Transaction()
        self._joined[call], transaction.turns[call] = transaction, None
        return transaction

    async def _load(self) -> None:
        ownership, address = self.storage.ownership, self._mailbox.address
        async with self._lock:
            if self._data is not None:
                return
            await ownership.flush(address)  # an earlier instance's last commit may be under way
            stored = await ownership.store.state(address)
            if stored is None:
                self._copy, self._data = _UNREAD, self._type.blank(self.storage.refs)
            else:
                self._copy, self._data = self._type.load(stored, self.storage.refs)
            self._revision = stored.revision if stored else 0

    async def _begin_once(self, call: Call, once: Once, transaction: Transaction) -> Body | None:
        """A body that answers in the handler's place, or None if the handler is to run."""
        store, handler = self.storage.ownership.store, self._mailbox.handlers.calls[call.method]
        receipt = receipts.receipt_for(call, once, handler, self.storage.refs, store.now())
        if once.tick is not None and not call.caller and await store.call(once.key) is None:
            return partial(_answer, None)  # it was unscheduled while it waited in the mailbox
        if any(each and each.key == receipt.key for each in transaction.turns.values()):
            raise InvalidCall(f"{call.label} was not run: it is a call-back with its host's key")
        earlier = transaction.receipts.get(receipt.key)
        earlier = earlier or await store.receipt(call.address, receipt.key)
        if earlier is None or not receipts.is_repeat(call, once, receipt, earlier):
            transaction.turns[call] = receipt
            return None
        if once.tick is not None:
            return partial(_answer, None)
        try:
            return partial(_answer, self.storage.decode_reply(handler, earlier.reply))
        except ValueError as error:
            problem = f"{call.label} has run under this key, but its reply no longer fits: {error}"
            raise InvalidCall(problem, started=True) from None

    def _with_reply(self, call: Call, receipt: Receipt, result: object) -> Receipt:
        if call.once is None or call.once.tick is not None:
            return receipt
        try:
            reply = encode(result, self.storage.refs)
            _check_size(reply)
            self.storage.decode_reply(self._mailbox.handlers.calls[call.method], reply)
        except ValueError as error:
            raise self._rolled_back(call, f"`once` cannot store its reply: {error}") from None
        return replace(receipt, reply=reply)

    def _take_change(self, transaction: Transaction) -> tuple[Change | None, Any]:
        """What there is to write, if anything, and a copy of the state that it writes."""
        address, state, copy = self._mailbox.address, None, _UNREAD
        if transaction.forget:
            transaction.state = _UNREAD
        elif transaction.state is not _UNREAD:
            try:
                data = encode(transaction.state, self.storage.refs)
                if data != self._data:
                    _check_size(data)
                    copy = self._type.decode(data, self.storage.refs)  # the proof that it loads
                    state = State(address, self._revision + 1, self._type.version, data)
            except Unfit as error:
                raise StoreError(f"its state cannot be stored: {error}") from None
        if (
            transaction.forget
            or transaction.receipts
            or transaction.unscheduled
            or transaction.calls
        ):
            change = Change(
                address,
                self._revision,
                transaction.forget,
                state,
                tuple(transaction.receipts.values()),
                tuple(transaction.unscheduled),
                tuple(transaction.calls.values()),
            )
            transaction.clear()
            return change, copy
        return (None if state is None else Change(address, self._revision, False, state)), copy

    def _send(self, change: Change) -> Outcome:
        outcome = self.storage.ownership.commit(change)
        if not (change.schedule or change.unschedule or change.forget):
            return outcome
        # The outbox must hear of the commit even if this turn is cancelled first.
        outcome.add_done_callback(partial(self._tell_outbox, change))
        return asyncio.shield(outcome)

    def _tell_outbox(self, change: Change, _: Outcome) -> None:
        self.storage.on_calls_changed(min((each.due for each in change.schedule), default=math.inf))

    def _take_outcome(self, failure: StoreError | None, change: Change, copy: Any) -> None:
        if failure is not None:
            if isinstance(failure, OutcomeUnknown | Conflict):
                self._data, self._in_doubt = None, True
            raise type(failure)(str(failure))  # the whole group shares the original
        if change.state is not None:
            self._data, self._revision, self._copy = change.state.data, change.state.revision, copy
        elif change.forget:
            self._data, self._revision, self._copy = self._type.blank(self.storage.refs), 0, _UNREAD

    def _rolled_back(self, call: Call, why: str) -> UnknotError:
        return call.own_error(StoreError(f"{call.label} was rolled back: {why}", started=True))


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
