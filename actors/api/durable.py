"""The base class of actors whose state outlives their process, `once` and `scheduled_calls`."""

import sys
import warnings
from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar
from zoneinfo import ZoneInfo

from unknot.actors.admission.wrappers import function_of, with_key
from unknot.actors.api.actor import Actor
from unknot.actors.durable import calendars
from unknot.actors.durable.listing import MAX_LISTED, info_of
from unknot.actors.durable.listing import ScheduledCallInfo as ScheduledCallInfo
from unknot.actors.durable.log import Log as Log
from unknot.actors.durable.runs.questions import RunQuestions
from unknot.actors.durable.scheduled import check_times
from unknot.actors.durable.state import DurableInstance
from unknot.actors.durable.transaction import outside_turn
from unknot.actors.durable.transactions import ActorTransactions
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.instance import mailbox_of
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import current_activity
from unknot.actors.refs import method_of, one_actor, target_of
from unknot.core.address import parse
from unknot.core.keys import check_key_text

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class DurableActor(Actor, RunQuestions, DurableInstance[S]):
    """An actor whose `state` is kept in the federation's store. Each turn is a transaction.

        @dataclass
        class Chat:
            history: list[str] = field(default_factory=list)

        class Conversation(DurableActor[Chat]):
            async def say(self, text: str) -> int:
                self.state.history.append(text)
                return len(self.state.history)

    A turn that returns has its state and its scheduled calls on disk before its reply leaves. One
    that raises or is cancelled is rolled back. Ordinary calls that it made are not taken back.

    The state's class is any record that can cross a border and can be made with no arguments. To
    change it, see `state_version` and `migrate`. A durable actor runs one turn at a time.
    """

    __slots__ = ()

    @property
    def state(self) -> S:
        """This turn's copy of the state. Change it in place, or assign to it.

        Keep no part of it in an attribute: the next turn gets another copy.

        Raises:
            RuntimeError: No turn of this actor is running here, as in `__init__` or `start_soon`.
        """
        state: S = _transactions(self, "self.state").state()
        return state

    @state.setter
    def state(self, state: S) -> None:
        _transactions(self, "self.state").current("self.state")[1].state = state

    @property
    def key(self) -> str:
        """The key in the address `"domain/kind/key"`. For a spawned actor, it is its name."""
        address = parse(self.address)
        return address.key or address.kind

    # Not `async def`, which would make it a handler that any caller could invoke.
    def commit(self) -> Coroutine[Any, Any, None]:
        """Await this to keep what the turn has done so far, whatever follows.

        The call then counts as having run, so a repeat through `once` or a schedule runs nothing.

        Raises:
            StoreError: The commit failed. The turn then fails too, even if it catches this.
            RuntimeError: No turn of this actor is running here.
        """
        transactions = _transactions(self, "self.commit()")
        turn, _ = transactions.current("self.commit()")
        if turn.is_run:
            raise RuntimeError(
                "self.commit() cannot be used in a run, which starts again on the state that it "
                "began with. Its steps are stored already: `emit` what others should see meanwhile"
            )
        return transactions.commit_early(turn)

    def forget(self) -> None:
        """Blank the state, and have this turn's commit delete all that is stored for the actor.

        That is the state with its logs, the calls that it has scheduled so far, and the replies
        kept by `once`. What the turn changes or schedules after this is kept.

        Raises:
            RuntimeError: No turn of this actor is running here.
        """
        _transactions(self, "self.forget()").current("self.forget()")[1].forget_all()

    def schedule(
        self,
        method: Callable[P, Awaitable[Any]],
        /,
        *,
        after: float | datetime = 0,
        every: float | None = None,
        cron: str | None = None,
        zone: str | ZoneInfo | None = None,
        name: str | None = None,
    ) -> Callable[P, None]:
        """A plain function that schedules a call of `method`, as a part of this turn's commit.

            self.schedule(other.deposit)(amount)
            self.schedule(self.expire, after=3600, name="expiry")()
            self.schedule(self.report, cron="0 16 * * FRI", zone="Europe/Paris", name="report")()

        Nothing is scheduled until that function is called. The call is then sent, through restarts
        too, until its handler has returned. A durable receiver commits it exactly once, and any
        other may see it twice. If it keeps failing it becomes a dead letter, with a `schedule.dead`
        event. A repeating call goes on to its next tick instead.

        Args:
            method: A handler of a ref or of `self`, not yet called.
            after: The seconds until it is due, or an aware `datetime`.
            every: Repeat it at this interval, in seconds. Missed ticks run once.
            cron: Repeat it at the times of this five-field expression, in place of `after` and
                `every`. A time that a clock change skips or repeats runs once.
            zone: The time zone of `cron`, which needs one.
            name: It replaces this actor's earlier call of the name, and `unschedule` removes it.
                If that is the very same repeating call, it keeps its beat.

        Raises:
            TypeError, ValueError: An option is of the wrong type, out of range or malformed,
                or does not go with another.
            InvalidCall: From the function, if the arguments do not fit or cannot be stored.
            RuntimeError: No turn of this actor is running here.
        """
        ref, handler = target_of(method, "schedule")
        one_actor(ref, "schedule")
        check_times(after, every, cron)
        calendar = None if cron is None and zone is None else calendars.checked(cron, zone)
        if name is not None:
            check_key_text("name", name)
        transactions = _transactions(self, "self.schedule()")
        transactions.current("self.schedule()")
        storage = self.domain.__unknot__.storage

        def add(*args: P.args, **kwargs: P.kwargs) -> None:
            turn, transaction = transactions.current("self.schedule()")
            payload = storage.delivery.payload_for(turn, ref.address, handler, args, kwargs)
            when = after, every, calendar
            call = storage.new_call(turn.address, name, ref.address, handler, payload, *when)
            transaction.schedule(call)

        return _WarnsIfDropped(add, f"self.schedule({handler.name})", sys._getframe(1))

    def unschedule(self, name: str) -> None:
        """Have this turn's commit remove the call of this name, if there is one.

        A call to the actor itself then never starts, even if it is already in the mailbox.

        Raises:
            TypeError, ValueError: `name` could not be a call's name.
            RuntimeError: No turn of this actor is running here.
        """
        check_key_text("name", name)
        _transactions(self, "self.unschedule()").current("self.unschedule()")[1].unschedule(name)


def once(method: Callable[P, Awaitable[T]], /, *, key: str) -> Callable[P, Coroutine[Any, Any, T]]:
    """A function like `method`, whose call a durable actor runs at most once for this key.

        receipt = await once(till.pay, key=order.id)(order.total)

    The reply is stored in the turn's own commit. For at least 24 hours a repeat gets that reply and
    runs nothing, so a call that ended with `started=None` can be sent again. A turn that fails
    leaves no key, unless it has called `self.commit()`.

    Args:
        method: A handler of a ref to a `DurableActor`, not yet called. It may come from
            `retrying` or `delegate`.
        key: 1 to 256 printable characters. Each calling domain has its own keys at each actor.

    Raises:
        TypeError, ValueError: `method` is not a ref's method, or `key` is malformed.
        InvalidCall: From the function, if the callee is not durable, or the key has been used with
            another method or other arguments.
        AlreadyRan: From the function, if the call ran in part or its reply has been forgotten.
    """
    inner = method_of(method, "once")
    one_actor(inner.ref, "once")
    return function_of(with_key(inner, "once", key))


async def scheduled_calls(*, limit: int = 1000) -> list[ScheduledCallInfo]:
    """The running durable actor's pending calls, soonest first, and then its dead letters.

        reminders = {call.name: call.due for call in await scheduled_calls() if not call.dead}

    A turn sees what it has scheduled and unscheduled so far, and a reader sees the last commit.
    A call is pending until its handler has returned. The actor's runs are left out.

    Args:
        limit: The most pending calls, and also the most dead letters. It is at most 10,000.

    Raises:
        TypeError, ValueError: `limit` is not an int in that range.
        RuntimeError: No turn of a durable actor is running here.
        StoreError: The store could not be read.
    """
    if not isinstance(limit, int) or isinstance(limit, bool):
        raise TypeError(f"limit must be an int, not {type(limit).__name__}")
    if not 1 <= limit <= MAX_LISTED:
        raise ValueError(f"limit must be from 1 to {MAX_LISTED:,}, not {limit}")
    turn = current_activity.get()
    mailbox = turn.mailbox if isinstance(turn, Call) else None
    transactions = mailbox.transactions if isinstance(mailbox, Mailbox) else None
    if not isinstance(transactions, ActorTransactions):
        raise outside_turn("scheduled_calls()", "a DurableActor")
    calls = await transactions.scheduled_calls(limit)
    lead = transactions.storage.writer.lease.clock.calendar_lead()
    return [info_of(call, lead) for call in calls]


class _WarnsIfDropped(Generic[P]):
    """A function that does nothing until it is called, and so warns as a coroutine does."""

    def __init__(self, function: Callable[P, None], what: str, made_in: FrameType) -> None:
        self._function = function
        self._what = what
        self._place: tuple[str, int] | None = made_in.f_code.co_filename, made_in.f_lineno

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        self._place = None
        self._function(*args, **kwargs)

    def __del__(self) -> None:
        if self._place:
            text = f"{self._what} was never called, so nothing was scheduled: add () to it"
            warnings.warn_explicit(text, RuntimeWarning, *self._place)


def _transactions(actor: DurableActor[Any], what: str) -> ActorTransactions:
    mailbox = mailbox_of(actor)
    if not isinstance(transactions := mailbox.transactions, ActorTransactions):
        raise outside_turn(what, mailbox.address)
    return transactions
