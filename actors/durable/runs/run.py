"""One open run. It owns the run's stored call, its turn, and the calls that follow it.

Its state changes only along `TRANSITIONS`. Whatever ends a run is stored before its slot is free,
or a crash would have it start again on a state that later turns had changed.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final, Protocol

from msgspec.structs import replace

from unknot.actors.durable import committed
from unknot.actors.durable.delivery import Delivery
from unknot.actors.durable.runs.errors import write_error
from unknot.actors.durable.runs.followers import Follower
from unknot.actors.durable.runs.journal import Journal, persist
from unknot.actors.durable.runs.player import Player
from unknot.actors.durable.runs.records import CancelAsked, Ending, EndState, Signal, pack
from unknot.actors.durable.runs.states import (
    ARRIVING,
    ENDING,
    GONE,
    PAUSED,
    PLAYING,
    QUEUED,
    TRANSITIONS,
    State,
)
from unknot.actors.durable.scheduled import Origin, run_id_in, with_origin
from unknot.actors.durable.transactions import ActorTransactions
from unknot.actors.kernel.call import COMMITTING, Call
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import CLOSED, MOVING, Partition
from unknot.core.errors import (
    ActorStopped,
    RunCancelled,
    RunPaused,
    StoreError,
    UnknotError,
)
from unknot.core.events import PausedRun
from unknot.storage.rows import Change, Receipt, ScheduledCall

MAX_CRASHES: Final = 5
DEFAULT_KEEP: Final = 7 * 86_400.0
_FLUSH_AFTER: Final = 0.02
"""Items that are emitted within this time share a commit."""
NEVER: Final = 1e300


class Storage(committed.Storage, Protocol):
    """The domain's part of the store, as runs use it."""

    delivery: Delivery

    def now(self) -> float: ...

    def epoch(self, address: str) -> int: ...

    def partition_of(self, address: str) -> Partition: ...

    def new_call(
        self,
        sender: str,
        name: None,
        target: str,
        handler: Handler,
        payload: bytes,
        after: float,
        every: None,
    ) -> ScheduledCall: ...

    def keep_for_later(self, tell: Call) -> None: ...


class RunDesk(Protocol):
    """What a run needs of its actor's desk."""

    mailbox: Mailbox
    transactions: ActorTransactions
    storage: Storage

    def in_background(self, work: Callable[[], Awaitable[object]]) -> None: ...

    async def on_play(self, run: "OpenRun") -> None: ...

    def on_gone(self, run: "OpenRun", *, keeps_slot: bool) -> None: ...

    def on_paused(self, run: "OpenRun") -> None: ...

    def on_rest(self) -> None: ...

    def reload(self) -> None: ...


class OpenRun:
    """One run that has not ended.

    It is also its turn's `Reply`, through which it hears of an abort or a deadline.
    """

    def __init__(self, desk: RunDesk, row: ScheduledCall, origin: Origin, state: State) -> None:
        self._desk = desk
        self._mailbox = desk.mailbox
        self._storage = storage = desk.storage
        self.refs = storage.refs
        self.key = key = origin.run_key
        self.row = row
        self.state = state
        self.origin = origin
        self.ending: Ending | None = None
        self.followers: dict[Follower, None] = {}
        self.journal = Journal(storage.writer, row.sender, key, self._flush_soon)
        self._loaded = asyncio.Lock() if state is not ARRIVING else None
        self.turn: Call | None = None
        self.player: Player | None = None
        self.settled = asyncio.Event()
        """Set when it is no longer arriving."""
        self.wake_at = 0.0
        """When it must next be in memory."""
        self._is_flush_due = False
        self._is_left = False
        self.put_off: list[Callable[[], None]] | None = None
        """While its call is being stored: what has befallen it meanwhile."""
        self.gone = asyncio.Event()
        self.scheduled_as = ""
        """The id of the call that starts it, if its own domain has scheduled that."""
        self.has_slot = False
        self.on_slot: Callable[[], None] | None = None
        """What stores it, if that waits until it has the slot."""
        if state is not ARRIVING:
            self.settled.set()

    @property
    def label(self) -> str:
        return f"the run {self.id!r} of {self.row.sender}.{self.row.method}"

    @property
    def id(self) -> str:
        return run_id_in(self.key)

    def now(self) -> float:
        return self._storage.now()

    def enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state
        self.settled.set()

    def receipt(self, ending: Ending | None) -> Receipt:
        fingerprint = self.origin.fingerprint
        if ending is None:
            return Receipt(self.row.sender, self.key, fingerprint, b"", NEVER, "partial")
        handler = self._mailbox.handlers.calls.get(self.row.method)
        keep = DEFAULT_KEEP if handler is None or handler.keep is None else handler.keep
        return Receipt(self.row.sender, self.key, fingerprint, pack(ending), self.now() + keep)

    async def load(self) -> None:
        """Read its journal, if that has not been done. Raises `StoreError`."""
        if (lock := self._loaded) is not None:
            async with lock:
                if self._loaded is not None:
                    journal = Journal(
                        self._storage.writer, self.row.sender, self.key, self._flush_soon
                    )
                    await journal.load()
                    self.journal, self._loaded = journal, None

    async def save(self, **changes: Any) -> None:
        """Change its stored call."""
        await self._begin_save(**changes)()

    def _begin_save(self, **changes: Any) -> Callable[[], Awaitable[None]]:
        """The commit is begun at once. What is returned awaits it, and tries it again."""
        self.row = replace(self.row, **changes)
        change = Change(self.row.sender, update=self.row)
        return partial(self._see_through, self._storage.writer.commit(change))

    async def _see_through(self, first_try: Awaitable[StoreError | None]) -> None:
        failure, row = await first_try, self.row
        if failure is not None:
            # A retry may land after later changes, so it must never put off a wake.
            row = row if row.dead else replace(row, send_at=0.0)
            await persist(self._storage.writer, Change(row.sender, update=row))
        self._storage.on_calls_changed(row.send_at)

    def save_soon(self, **changes: Any) -> None:
        self._desk.in_background(self._begin_save(**changes))

    # What its holders ask for.

    async def signal(self, signal: Signal | CancelAsked) -> None:
        await self.load()
        if self.state is GONE:
            raise self.moved_error()
        if isinstance(signal, Signal) and self.player is not None:
            self.player.check_signal(signal.name, signal.data)
        self.journal.add_once(signal)
        self.wake_at = 0.0
        if self.player is not None:
            if isinstance(signal, CancelAsked):
                self.player.on_cancel()
            else:
                self.player.on_signal()
        await self.journal.flush()
        if self._is_left:  # it was suspended meanwhile, to sleep until some later time
            await self.save(send_at=0.0)

    async def ask_cancel(self, request_id: str) -> None:
        await self.load()
        if self.state is PAUSED or (self.state is QUEUED and not self._may_have_begun()):
            self.end_outright("cancelled", RunCancelled(f"{self.label} was cancelled"))
            await self.gone.wait()
        elif self.state is not ENDING:
            await self.signal(CancelAsked(request_id))

    def on_owner_left(self, call: Call) -> None:
        is_late = call.chain.deadline is not None and call.chain.deadline <= call.home.time()
        if call.was_cut_off() or any(each.mode == "owns" for each in self.followers):
            return
        if self.put_off is not None:
            self.put_off.append(partial(self.on_owner_left, call))
        elif self.state is ARRIVING and self.turn is not None:
            self.turn.cancel()
        elif self.state is QUEUED and not self._may_have_begun():
            self.end_outright("withdrawn", RunCancelled(f"{self.label} was cancelled"))
        elif self.state is not GONE and not is_late:
            self._desk.in_background(partial(self.ask_cancel, call.identify()))

    # What its desk asks for.

    def stop(self) -> None:
        """Leave it to the store, now or at the end of its steps."""
        if self.player is not None:
            self.player.stop()
        elif self.state in (QUEUED, PLAYING, PAUSED):
            self.suspend()

    def withdraw_turn(self) -> None:
        turn, self.turn = self.turn, None
        if turn is not None:
            turn.cut_off()
            turn.reply = None
            turn.cancel()

    def answer(self, result: object, error: BaseException | None = None) -> None:
        for follower in list(self.followers):
            follower.answer(result, error)

    def moved_error(self) -> UnknotError:
        goes_on = "It goes on when its actor is back: ask for it again"
        return ActorStopped(f"{self.label} has been suspended. {goes_on}", started=None)

    def paused_error(self, label: str) -> RunPaused:
        return RunPaused(
            f"{label} cannot go on, since {self.label} is paused: {self.row.error}. Start a "
            "process whose code fits it, or cancel it"
        )

    # What its player asks for.

    def pause(self, why: str) -> None:
        if self.state in (QUEUED, PLAYING):
            self.enter(PAUSED)
            # The next process gets one more try, even if this run is what took the others down.
            crashes, epoch = (
                min(self.row.crashes, MAX_CRASHES - 2),
                self._storage.epoch(self.row.sender),
            )
            self.save_soon(dead=True, error=why[:1000], crashes=crashes, failures=epoch)
            event = {
                "address": self.row.sender,
                "method": self.row.method,
                "id": self.id,
                "reason": why,
            }
            self._mailbox.home.events.emit(PausedRun, **event)
            self._desk.on_paused(self)

    def suspend(self, *, lost_store: bool = False) -> None:
        is_ending = self.state is ENDING or (self.turn and self.turn.state is COMMITTING)
        if self.state is GONE or (is_ending and not lost_store):
            return
        keeps_slot = (
            lost_store or self.state is PLAYING or (self.state is QUEUED and self._may_have_begun())
        )
        self.enter(GONE)
        if not (lost_store or self.row.dead or self._mailbox.home.halted):
            self._is_left, deadline = True, self.origin.deadline
            self._note_signals()
            self.save_soon(
                send_at=min(self.wake_at, NEVER if deadline is None else deadline), crashes=0
            )
        self.journal.tail.close(self.moved_error())
        self.gone.set()
        self._desk.on_gone(self, keeps_slot=keeps_slot)
        if lost_store:
            self._desk.reload()
        self.withdraw_turn()
        partition = self._storage.partition_of(self.row.sender)
        for follower in list(self.followers):
            if partition.phase in (MOVING, CLOSED) and follower.can_be_handed_back():
                follower.call.cut_off()  # the border takes it back once the partition is closed
            else:
                follower.answer(None, self.moved_error())
        if self.followers:
            partition.hand_back()

    def rest_until(self, when: float | None) -> None:
        self.wake_at = when or 0.0
        if when is not None:
            self.progressed()
            self._desk.on_rest()

    def progressed(self) -> None:
        if self.row.crashes and self.state is PLAYING:
            self.save_soon(crashes=0)

    def state_bytes(self) -> bytes:
        assert self.turn is not None
        return self._desk.transactions.state_bytes(self.turn)

    # What its turn reports.

    def done(self) -> bool:
        return self.turn is None

    def set_result(self, result: object) -> None:
        """The run has answered its followers itself."""

    def set_exception(self, error: BaseException) -> None:
        if (turn := self.turn) is None or self.state in (ENDING, GONE, PAUSED):
            return
        if self.put_off is not None:
            self.put_off.append(partial(self.set_exception, error))
        elif self.state is ARRIVING:
            self.refuse(error)
        elif turn.is_cut_off or (isinstance(error, _NOT_ITS_OWN) and self.state is QUEUED):
            self.suspend()
        else:
            self.end_outright("failed", error)

    def cancel(self) -> None:
        """Its turn has been cancelled."""
        self.set_exception(ActorStopped(f"{self.label} was cancelled before it started"))

    def refuse(self, error: BaseException) -> None:
        """It was never stored."""
        if self.turn is not None and self.turn.kind == "tell":
            self._mailbox.home.events.report_lost(self.row.sender, self.row.method, error)
        self.finish(None, error)
        self.withdraw_turn()

    def end_outright(self, state: EndState, error: BaseException) -> None:
        turn, was_running = self.turn, self.state is PLAYING
        self.enter(ENDING)
        if not was_running:
            self.withdraw_turn()
        elif turn is not None and not self.followers:
            turn.home.events.report_lost(turn.address, turn.method, error)
        self._desk.in_background(partial(self.store_end, state, error))

    async def store_end(self, state: EndState, error: BaseException) -> None:
        assert isinstance(error, Exception)
        if isinstance(error, UnknotError) and error.arose == "call":
            error.arose = "handler"  # or its callers would take it for a reason to ask again
        try:
            await self.load()
            await self.journal.flush()
            receipts = (self.receipt(self.ending_as(state, write_error(error))),)
            await persist(
                self._storage.writer, Change(self.row.sender, receipts=receipts, finish=self.row.id)
            )
        except StoreError:
            self.suspend(lost_store=True)
            return
        if self.state is ENDING:
            self.finish(None, error)

    def ending_as(self, state: EndState, data: bytes) -> Ending:
        journal = self.journal
        self.ending = Ending(self.row.method, state, data, journal.items, sorted(journal.retracted))
        return self.ending

    def finish(self, result: object, error: BaseException | None = None) -> None:
        self.enter(GONE)
        self.journal.tail.close()
        self.gone.set()
        self._desk.on_gone(self, keeps_slot=False)
        self.answer(result, error)

    def _note_signals(self) -> None:
        """So that an operator can see what it waits for, and need not have it replayed."""
        signals = self.origin.signals if self.player is None else tuple(self.player.listens_for())
        if signals != self.origin.signals:
            self.origin = replace(self.origin, signals=signals)
            self.row = with_origin(self.row, self.origin)

    def _may_have_begun(self) -> bool:
        """It keeps its slot and its compensations, even if this process has yet to play it."""
        return self._loaded is not None or bool(self.journal.outcomes or self.journal.timers)

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._desk.in_background(self._flush_later)

    async def _flush_later(self) -> None:
        await asyncio.sleep(_FLUSH_AFTER)
        self._is_flush_due = False
        with suppress(StoreError):  # the next step meets the outage itself
            if self.state is PLAYING:
                await self.journal.flush()


_NOT_ITS_OWN: Final = (ActorStopped, StoreError, RunPaused)
"""What a stored run's turn may meet before it starts. The run then waits for a later instance."""
