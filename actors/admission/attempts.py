"""Sends a call that may take several attempts: to another member of a group, or on other terms.

Each attempt is an ordinary call from the caller's own task, so it is in the wait graph like any
other. Whether there is another attempt is the `Course`'s decision.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from unknot.actors.admission.questions import QUESTIONS
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.kernel.chain import Options, changed_options, current_options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Reply, Wait, ensure_activity
from unknot.actors.refs import Ref
from unknot.actors.waits.streams import Inlet
from unknot.core.errors import DeadlineExceeded, UnknotError
from unknot.core.keys import CallKey
from unknot.core.terms import Counter, ReducedConcurrency, Terms
from unknot.core.timers import TimerEntry
from unknot.transport.workload import CallKind

_ANSWER_SLACK = 0.25
"""The executor enforces the deadline, and knows whether the task started. The proposer waits this
much longer for its word before it gives up by itself."""


class Course(Protocol):
    """Where one call's attempts go. Each `begin` is followed by one `end`."""

    def begin(self) -> tuple[Ref, Terms | None]: ...

    def answered(self) -> None:
        """A stream's first item has come."""

    def end(self, error: BaseException | None) -> None: ...

    def go_on(self, error: UnknotError) -> None:
        """The attempt never started. Prepare another, or raise the call's error."""

    def take(self, counter: Counter, terms: Terms) -> None:
        """The course has ended in a refusal. Begin it again, with this counter taken."""


class OneActor:
    """The course of a call that has only one actor to go to."""

    def __init__(self, ref: Ref, terms: Terms | None = None) -> None:
        self._ref, self._terms = ref, terms

    def begin(self) -> tuple[Ref, Terms | None]:
        return self._ref, self._terms

    def answered(self) -> None:
        pass

    def end(self, error: BaseException | None) -> None:
        pass

    def go_on(self, error: UnknotError) -> None:
        raise error

    def take(self, counter: Counter, terms: Terms) -> None:
        self._terms = terms


class _Patience:
    """Fails a delegation whose executor has been silent for too long."""

    def __init__(self, wait: RemoteCall, promised: float, *, until_first_item: bool) -> None:
        self.expiry: TimerEntry | None = None
        self._wait, self._until_first_item = wait, until_first_item
        self._seconds = promised + wait.outbound.peers.port.link.round_trip + _ANSWER_SLACK
        wait.home.deadlines.watch(self, wait.home.time() + self._seconds)

    def is_done(self) -> bool:
        return self._wait.is_done() or (self._until_first_item and bool(self._wait.started))

    def expire(self) -> None:
        if not self.is_done():
            silence = (
                f"{self._wait.label} gave no answer in {self._seconds:.3g} s, though an executor "
                "answers by the deadline. The task may have run. Check that its domain is up, and "
                "can be reached"
            )
            self._wait.fail(DeadlineExceeded(silence, started=self._wait.started))

    def end(self) -> None:
        self._wait.home.deadlines.forget(self)


class _Attempts:
    """One call's attempts. They share its timeout."""

    def __init__(
        self,
        course: Course,
        call: tuple[Handler, CallKind, tuple[Any, ...], dict[str, Any]],
        made_under: Options | None,
        key: CallKey | None = None,
    ) -> None:
        self._course, self._call = course, call
        self._changes = made_under.changes() if made_under is not None else {}
        if key is not None:
            self._changes["call_key"] = key
        self._first_sent_at: float | None = None
        self._wait: Wait | None = None
        self._patience: list[_Patience] = []
        self._timed_out: DeadlineExceeded | None = None

    def send(self, reply: Reply | None) -> Wait:
        ref, terms = self._course.begin()
        home = ref.__unknot_router__.home
        changes: dict[str, Any] = {**self._changes, "terms": terms}
        if self._first_sent_at is None:
            self._first_sent_at = home.time()
        elif "timeout" in changes:
            changes["timeout"] = max(0.0, changes["timeout"] - (home.time() - self._first_sent_at))
        with changed_options(**changes):
            wait = self._wait = ref.__unknot_router__.send(ref.address, *self._call, reply)
        # A deferred task's deadline starts only when it is accepted, which is not known here.
        if terms and isinstance(wait, RemoteCall) and type(terms.taken) is not ReducedConcurrency:
            self._patience.append(_Patience(wait, terms.sla.deadline, until_first_item=False))
            if terms.sla.first_item is not None:
                self._patience.append(_Patience(wait, terms.sla.first_item, until_first_item=True))
        return wait

    def __enter__(self) -> None:
        """A block is one attempt. If there is to be another, the block's error is swallowed."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        wait, self._wait = self._wait, None
        while self._patience:
            self._patience.pop().end()
        if wait is not None and wait.reply is None and self._call[1] == "tell":
            wait.delist()  # the mailbox has taken it, so it must not be cancelled
        elif wait is not None:
            wait.leave()
        self._course.end(error)
        if not isinstance(error, UnknotError) or error.started is not False:
            return False
        if isinstance(error, DeadlineExceeded):
            if wait is None:  # it was not even sent, so the caller's own time is spent
                raise self._timed_out or error from None
            self._timed_out = error
        self._course.go_on(error)
        return True


async def call(
    course: Course,
    handler: Handler,
    kind: CallKind,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    key: CallKey | None = None,
) -> Any:
    attempts = _Attempts(course, (handler, kind, args, kwargs), current_options.get(), key)
    while True:
        with attempts:
            wait = attempts.send(None if kind == "tell" else asyncio.Future())
            return await wait.reply if isinstance(wait.reply, asyncio.Future) else None


async def ask_admission(ref: Ref, question: str, *args: Any) -> Any:
    """Put one of `Questions` to the admission actor of the ref's domain."""
    return await call(OneActor(ref), QUESTIONS.calls[question], "admission", args, {})


def stream(
    course: Course, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncIterator[Any]:
    """The first attempt is sent at the first read, under the options that are in force now."""
    attempts = _Attempts(course, (handler, "stream", args, kwargs), current_options.get())
    iterator: list[weakref.ref[Any]] = []
    items = _read(attempts, course.answered, iterator)
    iterator.append(weakref.ref(items))
    return items


async def _read(
    attempts: _Attempts, answered: Callable[[], None], iterator: list[weakref.ref[Any]]
) -> AsyncIterator[Any]:
    ensure_activity()
    while True:
        inlet = Inlet()
        inlet.iterator = iterator[0]
        with attempts:
            inlet.read_from(attempts.send(inlet))
            if not await inlet.has_more():
                return
            answered()
            try:
                yield inlet.take()
                while await inlet.has_more():
                    yield inlet.take()
            except UnknotError as error:
                error.started = True  # whatever its executor says, the reader has had items
                raise
            return
