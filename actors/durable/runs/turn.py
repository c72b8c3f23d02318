"""A run as a turn: its handler is called, and then it is committed, or undone and failed."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from unknot.actors.durable.committed import check_size
from unknot.actors.durable.runs.player import NOTHING, Player
from unknot.actors.durable.runs.records import EndState
from unknot.actors.durable.runs.run import OpenRun, RunDesk
from unknot.actors.durable.runs.states import ENDING, PLAYING, QUEUED
from unknot.actors.kernel.background import compensate
from unknot.actors.kernel.baggage import set_carried
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import changed_options
from unknot.actors.kernel.outcome import as_reply
from unknot.core.errors import (
    InvalidCall,
    RunCancelled,
    StoreError,
    UnknotError,
)
from unknot.core.log import text_of
from unknot.values import encode


async def play(run: OpenRun, desk: RunDesk, /, *_: object, **__: object) -> None:
    """The body of a run's turn."""
    turn, run.has_slot = run.turn, True
    if run.on_slot is not None:
        run.on_slot()
    await run.settled.wait()
    if turn is not None and turn is run.turn and run.state is QUEUED:
        await _RunTurn(run, desk, turn).take()


class _RunTurn:
    def __init__(self, run: OpenRun, desk: RunDesk, turn: Call) -> None:
        self._run, self._desk, self._turn = run, desk, turn
        self._mailbox, self._storage = desk.mailbox, desk.storage

    async def take(self) -> None:
        run, turn = self._run, self._turn
        run.enter(PLAYING)
        try:
            await self._play()
        except StoreError:
            run.suspend(lost_store=True)
            turn.cancelled = True  # nothing is lost: the run goes on from what the store holds
            raise
        finally:
            if (player := run.player) is not None:
                player.end()
            run.player = None
            if run.state is ENDING:  # it was ended outright, and that is being stored
                await run.gone.wait()
            elif run.state is PLAYING:  # its task was cancelled from outside
                run.suspend()
            if turn.is_cut_off:
                turn.take_compensations()

    async def _play(self) -> None:
        run, turn = self._run, self._turn
        await run.load()
        await self._desk.on_play(run)
        handler = self._mailbox.handlers.calls.get(run.row.method)
        try:
            if handler is None or handler.keep is None:
                raise InvalidCall(f"{run.row.method} is no longer a @resumable handler")
            args, kwargs = self._storage.delivery.arguments_of(run.row, handler)
        except InvalidCall as error:
            run.pause(text_of(error))
            raise asyncio.CancelledError from None
        if run.origin.budget is not None:
            budget = run.journal.use_budget(run.origin.budget, run.row.id)
            self._storage.delivery.share(budget)
            turn.chain = replace(turn.chain, budget=budget)
        set_carried(turn.chain.baggage, turn.home.carry)
        player = run.player = Player(run, turn, run.row.id)
        self._desk.transactions.watch_state(turn, player.note_use_of_state)
        with player.root.entered():
            try:
                result = await getattr(self._mailbox.actor, run.row.method)(*args, **kwargs)
                await player.raise_recorded_failure()
            except Exception as error:
                failure: Exception = error
            else:
                if (unstorable := await self._commit(result)) is None:
                    return
                failure = unstorable
            if turn.cancelled:  # it raised as it was unwinding
                raise asyncio.CancelledError
            await self._undo(player, failure)
        await self._fail(failure)

    async def _commit(self, result: object) -> UnknotError | None:
        """Commit its state together with its end. Returns why it never can be, if that is so."""
        run, turn = self._run, self._turn
        if turn.cancelled:
            raise asyncio.CancelledError
        await run.journal.flush()
        try:
            check_size(data := encode(result, run.refs))
            self._storage.decode_reply(self._mailbox.handlers.calls[run.row.method], data)
        except ValueError as error:
            return InvalidCall(
                f"the result of {run.label} cannot be stored: {error}. Return a value that can "
                "cross a border, and name its class in the handler's return annotation",
                started=True,
            )
        receipt = run.receipt(run.ending_as("done", data))
        try:
            await self._desk.transactions.commit_run(turn, receipt, run.row.id)
        except (StoreError, InvalidCall) as error:
            if error.arose == "state" or isinstance(error, InvalidCall):
                return error
            raise
        run.finish(result)
        return None

    async def _undo(self, player: Player, failure: Exception) -> None:
        """Compensations are steps, so a crash neither loses nor repeats one.

        One that calls this very actor needs its slot, and so is left until the turn has ended.
        """
        turn, player.is_undoing, steps = self._turn, True, []
        for undo in turn.take_compensations():
            ref = getattr(getattr(undo, "func", None), "__self__", None)
            if getattr(ref, "address", None) == turn.address:
                turn.add_compensation(undo)
            else:
                steps.append(
                    partial(
                        player.step,
                        player.root,
                        "compensate",
                        b"",
                        partial(_quietly, undo),
                        NOTHING,
                    )
                )
        if steps:
            await player.record_failure(failure)
        with changed_options(new_chain=True):
            await compensate(turn.site.router, turn.address, [*steps])

    async def _fail(self, error: Exception) -> None:
        run, turn = self._run, self._turn
        reply = as_reply(turn, error)
        parts = error.split(RunCancelled) if isinstance(error, ExceptionGroup) else None
        is_cancel = parts[1] is None if parts else isinstance(error, RunCancelled)
        state: EndState = "cancelled" if is_cancel and run.journal.was_cancelled else "failed"
        if state == "cancelled":
            reply = RunCancelled(f"{run.label} was cancelled")
        elif not run.followers:
            turn.home.events.report_lost(turn.address, turn.method, error)
        run.enter(ENDING)
        await run.store_end(state, reply)
        raise error


async def _quietly(undo: Callable[[], Awaitable[object]]) -> None:
    await undo()
