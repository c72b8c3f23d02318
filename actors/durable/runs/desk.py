"""One actor's runs. It owns the table of those that are open, in the order in which they came.

A run that has begun keeps the actor's slot until it ends, through passivations and restarts too.
So when one is suspended the mailbox is paused, and when the actor starts that run goes first.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final

from msgspec.structs import replace

from unknot.actors.border import receipts
from unknot.actors.durable.entries import ALL
from unknot.actors.durable.runs.errors import read_error
from unknot.actors.durable.runs.followers import Follower
from unknot.actors.durable.runs.records import Ending, read_ending
from unknot.actors.durable.runs.run import MAX_CRASHES, OpenRun, Storage
from unknot.actors.durable.runs.states import ARRIVING, GONE, PAUSED, QUEUED
from unknot.actors.durable.runs.turn import play
from unknot.actors.durable.scheduled import payload_of
from unknot.actors.durable.transactions import ActorTransactions
from unknot.actors.kernel.call import BLOCKED, NEW, Call
from unknot.actors.kernel.mailbox import Mailbox, Post
from unknot.actors.kernel.placement import CLOSED, MOVING, SERVING, SETUP
from unknot.core.errors import (
    ActorStopped,
    AlreadyRan,
    CallDenied,
    InvalidCall,
    RemoteError,
    RunCancelled,
    RunNotFound,
    StoreError,
    UnknotError,
)
from unknot.storage.rows import HELD, RUN_KEY, RUN_LOGS, RUNS, Change, Receipt
from unknot.storage.store import OutcomeUnknown

MAX_OPEN_RUNS: Final = 1000
"""The most open runs of one actor. They run one after another, so more belong on more keys."""
_MAX_RELOADS: Final = 100
"""Further reloads count as crashes, so that a run which the store never takes is paused."""
_STARTS: Final = ("on_start", "restart")
_URGENT: Final = ("__run_cancel__", "__run_signal__")
"""A stop waits for the open step, which may end only by one of these."""


class Desk:
    def __init__(self, mailbox: Mailbox, transactions: ActorTransactions, storage: Storage) -> None:
        self.mailbox = mailbox
        self.transactions = transactions
        self.storage = storage
        self._partition = self.storage.partition_of(mailbox.address)
        self._open: dict[str, OpenRun] = {}
        self._arrivals: deque[OpenRun] = deque()
        """Those that are yet to be stored. The first is being stored, if `_is_storing`."""
        self._next_arrivals: list[OpenRun] | None = []
        """Until the actor has started, and while it passivates: those for the next instance."""
        self._is_storing = False
        self._is_stopping = False
        self._is_reserved = False
        """Whether a run that keeps the slot has been suspended."""
        self._paused: OpenRun | None = None
        self._reloads = 0
        """How often the instance has been replaced from the store since a run last ended."""

    # What the router asks.

    def takes(self, call: Call, from_turn: bool, post: Post) -> bool:
        if self._is_reserved and self._is_leaving():
            return self._turn_away(call)
        is_urgent = self._is_stopping and call.method in _URGENT and call.terms is None
        if is_urgent and any(run.player for run in self._open.values()):
            self.mailbox.start_reader(call)
            return True
        handler = self.mailbox.handlers.calls.get(call.method)
        if handler is None or handler.keep is None or call.kind == "stream":
            return False
        self.mailbox.check_open()
        self.check_not_paused(call.label)
        if len(self._open) + len(self._arrivals) + len(self._next_arrivals or ()) >= MAX_OPEN_RUNS:
            raise CallDenied(
                f"{call.label} was not started: the actor has {MAX_OPEN_RUNS:,} open runs, which "
                "is the limit. Give each run a hosted key of its own"
            )
        key, delivery = call.call_key, self.storage.delivery
        only_starts = key is not None and key.kind in ("run", "call")
        chain = call.chain
        if only_starts:
            kept = {"baggage": chain.baggage, "max_hops": chain.max_hops, "trace": chain.trace}
            chain = replace(call.home.new_chain(), **kept)
        text = call.identify() if key is None else receipts.text_of_key(key)
        origin = replace(
            delivery.origin_of(call, chain, self.storage.now()),
            run_key=run_key(call, text),
            fingerprint="" if key is None or key.kind == "call" else receipts.mark_of(key),
            budget=None if key is None else key.budget,
        )
        payload = delivery.payload_of_call(call, handler, origin)
        row = self.storage.new_call(call.address, None, RUNS, handler, payload, 0, None)
        run = OpenRun(self, replace(row, send_at=HELD), origin, ARRIVING)
        if key is not None and key.kind == "call" and not call.caller:
            run.scheduled_as = key.text
        turn = run.turn = replace(
            call.copy_for(run),
            chain=chain,
            body=partial(play, run, self),
            args=(),
            kwargs={},
            id="",
            call_key=None,
            is_run=True,
        )
        if call.kind == "tell":
            call.finish()
        else:
            self.mailbox.park(call, Follower(call, run, "starts" if only_starts else "owns"))
        try:
            post(self.mailbox, turn, from_turn)
        except UnknotError as error:
            if call.kind == "tell":
                raise
            run.refuse(error)
        # A start must not wait for a stopping actor's last turn, which may be waiting for it.
        if self._next_arrivals is not None and not (only_starts and self._is_stopping):
            self._next_arrivals.append(run)
            run.on_slot = partial(self._arrive_early, run)
        else:
            self._arrive(run)
        return True

    # What the actor's transactions and lifecycle ask.

    async def before_turn(self, call: Call) -> None:
        if call.kind == "hook" and call.method in _STARTS:
            await self._load()
        elif call.kind != "hook" or call.method != "on_stop":
            self.check_not_paused(call.label)

    def resume(self) -> bool:
        # A stop that came while the actor started may have suspended the run that keeps the slot.
        self._is_stopping, self._is_reserved = False, self._is_reserved and self._is_stopping
        self._arrivals += self._next_arrivals or ()
        self._next_arrivals = None
        if self._is_leaving():
            self.stop()
        elif self._paused is None and not self._is_reserved:
            self._post_stored()
        self._store_arrivals()
        return not self._is_reserved

    def stop(self) -> None:
        self._is_stopping = True
        if self._next_arrivals is None and not self._is_leaving():
            self._next_arrivals = []
        for run in reversed(list(self._open.values())):
            run.stop()
        self._clear_if_left()

    def is_resting(self) -> bool:
        runs = self._open.values()
        if self._arrivals or self._next_arrivals or any(run.followers for run in runs):
            return False
        return any(run.player is not None and run.player.is_resting() for run in runs)

    def after_forget(self, turn: Call) -> None:
        for run in list(self._open.values()):
            if run.turn is not turn and run.state in (QUEUED, PAUSED):
                run.end_outright("cancelled", RunCancelled(f"{run.label} was forgotten"))

    # What its runs report.

    def in_background(self, work: Callable[[], Awaitable[object]]) -> None:
        mailbox = self.mailbox
        mailbox.scheduler.start_background(mailbox.home, mailbox.address, "run", work, awaited=True)

    async def on_play(self, run: OpenRun) -> None:
        """An executor may serve runs out of order. The store must know which one has begun."""
        if self._is_stopping:  # it was on its way to the store when the others were stopped
            run.stop()
            raise asyncio.CancelledError
        if next(iter(self._open)) != run.key:
            self._open = {run.key: run} | self._open
            await run.save(due=0.0)

    def on_gone(self, run: OpenRun, *, keeps_slot: bool) -> None:
        is_first = next(iter(self._open.values()), None) is run
        if not keeps_slot:
            self._reloads = 0
        if self._open.get(run.key) is run:
            del self._open[run.key]
        if keeps_slot and is_first:
            self._is_reserved = True
            self.mailbox.pause()
            self._clear_if_left()
        elif run is self._paused and run.ending is not None:
            self._paused = None
            if not self._is_stopping:
                self._post_stored()
                self.mailbox.dispatch()

    def on_paused(self, run: OpenRun) -> None:
        self._paused = run
        for each in reversed(list(self._open.values())):
            each.withdraw_turn()
            each.answer(None, run.paused_error(each.label))

    def on_rest(self) -> None:
        if (supervisor := self.mailbox.supervisor) is not None:
            supervisor.on_rest()

    def reload(self) -> None:
        """The store may know more than this instance does, so another takes its place."""
        self._reloads += 1
        self.transactions.renew()

    # What a `Run` asks.

    async def find(self, call: Call, method: str, run_id: str) -> OpenRun | Ending:
        """Raises `RunNotFound`, or an error after which it may be asked for again."""
        key = run_key(call, run_id)
        found = self._open.get(key) or await self._stored(key)
        if isinstance(found, OpenRun) and found.row.method == method:
            return found
        ending = read_ending(found.reply) if isinstance(found, Receipt) and found.reply else None
        if ending is not None and ending.method == method:
            return ending
        raise RunNotFound(
            f"{call.address}.{method} has no run {run_id[:80]!r} of domain {call.caller_domain}: "
            "it was never started, or its record has been deleted"
        )

    def check_not_paused(self, label: str) -> None:
        if self._paused is not None:
            raise self._paused.paused_error(label)

    def run_of(self, call_id: str) -> OpenRun | None:
        return next((each for each in self._open.values() if each.row.id == call_id), None)

    async def cancel_paused(self, call_id: str) -> bool:
        """For an operator. False if the run with this stored call is not paused."""
        if (run := self.run_of(call_id)) is None or run.state is not PAUSED:
            return False
        await run.ask_cancel(call_id)
        if run.ending is None:
            raise run.moved_error()
        return True

    async def wake(self, call_id: str) -> None:
        """The outbox has found this run's call due. The actor is active, so it has the run."""
        run = self.run_of(call_id)
        stored = await self.storage.writer.store.call(call_id)
        if stored is None:
            return
        if run is None or run.state is GONE or (run.state is PAUSED and not stored.failures):
            if not self._is_stopping:  # its start was in doubt, or an operator has resent it
                if run is not None:
                    run.suspend()
                self.reload()
            raise ActorStopped(f"{self.mailbox.address} is being replaced")
        await run.save(send_at=HELD)

    # Loading and storing.

    async def _load(self) -> None:
        self._is_stopping = self._is_reserved = False
        await self.storage.writer.flush(self.mailbox.address)
        rows = await self.storage.writer.store.runs(self.mailbox.address)
        known = {run.row.id: run for run in self._open.values()}
        arriving = {run.row.id for run in self._arrivals}
        opened: dict[str, OpenRun] = {}
        for row in sorted(rows, key=lambda each: (each.due, each.id)):
            if row.id not in arriving and (origin := payload_of(row).origin) is not None:
                run = known.get(row.id) or OpenRun(self, row, origin, QUEUED)
                opened[run.key] = run
        self._open = {
            key: run for key, run in (opened | self._open).items() if run.state is not GONE
        }
        first = next(iter(self._open.values()), None)
        self._paused = first if first is not None and first.state is PAUSED else None
        if first is None or first.row.id in known:
            return
        if first.row.failures == self.storage.epoch(first.row.sender):  # this process has paused it
            first.enter(PAUSED)
            self._paused = first
        elif 0 < self._reloads <= _MAX_RELOADS:  # the store failed, and no process was lost
            await first.save(send_at=HELD, dead=False, error="")
        elif first.row.crashes >= MAX_CRASHES - 1:
            first.pause(f"its process was lost {MAX_CRASHES} times in a row with no step ended")
        else:  # it counts as a crash until the run gets further, or is suspended
            await first.save(send_at=HELD, dead=False, error="", crashes=first.row.crashes + 1)

    def _post_stored(self) -> None:
        """They go ahead of all that has come since, and the first takes the slot at once."""
        mailbox, runs = self.mailbox, list(self._open.values())
        for run in reversed(runs):
            if run.turn is None and run.state is QUEUED:
                chain = self.storage.delivery.chain_of(run.row, self.storage.now())
                origin, method = run.origin, run.row.method
                turn = run.turn = Call(
                    *(run, None, mailbox.home, chain, origin.hops, method, mailbox, "ask", (), {}),
                    body=partial(play, run, self),
                    caller=origin.caller,
                    is_shared=True,
                    is_run=True,
                )
                mailbox.put_first(turn, has_begun=run is runs[0])
                if chain.deadline is not None:
                    mailbox.home.deadlines.watch(turn, chain.deadline)

    def _arrive(self, run: OpenRun) -> None:
        self._arrivals.append(run)
        self._store_arrivals()

    def _arrive_early(self, run: OpenRun) -> None:
        """A mailbox's order may give the slot to a run that was meant for the next instance."""
        if self._next_arrivals and run in self._next_arrivals:
            self._next_arrivals.remove(run)
            self._arrive(run)

    def _store_arrivals(self) -> None:
        if self._arrivals and not self._is_storing:
            self._is_storing = True
            self.in_background(self._keep_storing)

    async def _keep_storing(self) -> None:
        try:
            while self._arrivals:
                if (run := self._arrivals[0]).state is ARRIVING:
                    try:
                        await self._store(run)
                    except UnknotError as error:
                        if run.state is ARRIVING:
                            run.refuse(error)
                self._arrivals.popleft()
        finally:
            self._is_storing = False

    async def _store(self, run: OpenRun) -> None:
        writer = self.storage.writer
        if run.scheduled_as and await self._is_held_back(run):
            return
        earlier = self._open.get(run.key) or await self._stored(run.key)
        if run.state is not ARRIVING:
            return
        if earlier is not None:
            self._repeat(run, earlier)
            return
        self.check_not_paused(run.label)
        drops = tuple((log + run.key, ALL) for log in RUN_LOGS)  # an earlier run had the id
        change = Change(
            run.row.sender, receipts=(run.receipt(None),), schedule=(run.row,), drops=drops
        )
        run.put_off = []
        try:
            failure = await writer.commit(change)
        finally:
            put_off, run.put_off = run.put_off, None
        if isinstance(failure, OutcomeUnknown):
            self.reload()
            raise StoreError(
                f"it is unknown whether {run.label} was stored: {failure}", started=None
            )
        if failure is not None:
            raise StoreError(f"{run.label} was not started: {failure}")
        self._open[run.key] = run
        run.enter(QUEUED)
        for follower in [each for each in run.followers if each.mode == "starts"]:
            follower.answer(None)
        for happen in put_off:
            happen()
        if self._is_stopping and self._is_leaving():
            run.stop()
        elif self._paused is not None:
            self.on_paused(self._paused)

    async def _is_held_back(self, run: OpenRun) -> bool:
        """A named call to oneself stays a scheduled call until it has the slot.

        So the turns ahead of it can still unschedule it, as they could any other.
        """
        had_slot = run.has_slot
        pending = await self.storage.writer.store.call(run.scheduled_as)
        if run.state is not ARRIVING:
            return True
        if pending is None:
            self.storage.census.on_passed_over(run.scheduled_as)
            run.finish(None)
            run.withdraw_turn()
        elif had_slot or pending.name is None or pending.sender != self.mailbox.address:
            return False
        elif run.has_slot:  # the turn before it may have committed during the read
            self._arrive(run)
        else:
            run.on_slot = partial(self._arrive, run)
        return True

    async def _stored(self, key: str) -> OpenRun | Receipt | None:
        """The receipt of a run that was not in memory, if it has ended and is still kept."""
        store, address = self.storage.writer.store, self.mailbox.address
        receipt = await store.receipt(address, key)
        if key in self._open:
            return self._open[key]
        if receipt is None or receipt.expires <= self.storage.now():
            return None
        if receipt.status != "partial":
            is_withdrawn = (
                receipt.status == "done" and read_ending(receipt.reply).state == "withdrawn"
            )
            return None if is_withdrawn else receipt
        origins = (payload_of(row).origin for row in await store.runs(address))
        if any(
            origin and origin.run_key == key for origin in origins
        ) or receipt != await store.receipt(address, key):
            raise ActorStopped(
                f"a run of {address} is on its way to or from the store: ask again", started=None
            )
        return None  # its call was forgotten

    def _repeat(self, run: OpenRun, earlier: OpenRun | Receipt) -> None:
        """Have the followers of a run that has arrived again follow the first."""
        if isinstance(earlier, Receipt) and earlier.status == "forgotten":
            raise AlreadyRan(f"{run.label} has run, and the actor has since forgotten it")
        ending = read_ending(earlier.reply) if isinstance(earlier, Receipt) else None
        method, mark = (
            (earlier.row.method, earlier.origin.fingerprint)
            if isinstance(earlier, OpenRun)
            else (ending and ending.method, earlier.fingerprint)
        )
        if method != run.row.method or not receipts.may_be_same(run.origin.fingerprint, mark):
            raise InvalidCall(
                f"{run.label} was not started: its id has been used for another method or other "
                "arguments. Give each distinct run an id of its own"
            )
        for follower in list(run.followers):
            if follower.mode == "starts":
                follower.answer(None)
            elif isinstance(earlier, OpenRun):
                self.check_not_paused(run.label)
                follower.move_to(earlier)
                self.mailbox.site.watcher.notice(follower.call, True)
            elif ending is not None and ending.state == "done":
                follower.answer(self._result_of(run, ending))
            elif ending is not None:
                follower.answer(None, error_of(ending))
        run.withdraw_turn()
        run.enter(GONE)

    def _result_of(self, run: OpenRun, ending: Ending) -> object:
        try:
            return self.storage.decode_reply(
                self.mailbox.handlers.calls[ending.method], ending.data
            )
        except ValueError as error:
            raise AlreadyRan(
                f"{run.label} has ended, but its result no longer fits: {error}"
            ) from None

    # Leaving.

    def _is_leaving(self) -> bool:
        """Whether no later instance will serve this mailbox."""
        return self._partition.phase not in (SETUP, SERVING) or self.mailbox.is_closed()

    def _clear_if_left(self) -> None:
        if self._is_reserved and self._is_leaving():
            for call in list(self.mailbox.waiting()):
                try:
                    if not call.is_done() and self._turn_away(call):
                        call.cancel()
                except ActorStopped as error:
                    call.fail(error)

    def _turn_away(self, call: Call) -> bool:
        """For a call that cannot run here, since a suspended run keeps the slot.

        A tell is stored as a message, and a call that the next owner can be sent is left to wait.
        """
        if call.kind == "tell" and call.state is not BLOCKED and not call.is_run:
            self.storage.keep_for_later(call)
            if call.state == NEW:
                call.finish()
            return True
        is_moving = self._partition.phase in (MOVING, CLOSED) and not self.mailbox.is_closed()
        if is_moving and call.caller and not call.is_run and call.terms is None:
            return False
        raise ActorStopped(
            f"{call.label} never ran: its actor is stopping or moving in the middle of a run. "
            "Send it again"
        )


def run_key(call: Call, run_id: str) -> str:
    return f"{RUN_KEY}{call.caller_domain} {run_id}"


def error_of(ending: Ending) -> Exception:
    try:
        error = read_error(ending.data)
    except ValueError as lost:
        error = RemoteError(f"the run of {ending.method} failed, and {lost}")
    if isinstance(error, UnknotError):
        error.arose = "handler"
    return error
