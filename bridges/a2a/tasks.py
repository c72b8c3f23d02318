"""One message to a foreign agent, and the task that it makes, followed to its end."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from a2a.client import Client, ClientCallContext
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    Part,
    SendMessageRequest,
    StreamResponse,
    Task,
    TaskState,
    TaskStatus,
)
from a2a.utils import errors
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES

from unknot.bridges.a2a.parts import reply_from, value_of
from unknot.bridges.outside.exchanges import CANCEL_SECONDS, Exchange
from unknot.bridges.outside.failures import error_from, remote_error
from unknot.bridges.outside.replies import Reply
from unknot.bridges.outside.retries import Retries
from unknot.core.backoff import backoff
from unknot.core.errors import CallDenied, DomainUnreachable, InvalidCall, UnknotError
from unknot.core.log import MAX_ERROR_TEXT, log, text_of
from unknot.values import Codec

T = TypeVar("T")

SILENCE_SECONDS = 5.0
"""How long an A2A 0.3 task whose stream has ended early may stay unchanged before it is given up.

Such an agent that raises only cuts the stream, as a proxy might, and leaves the task `working`.
"""
_FIRST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 1.0
_REFUSALS = (
    errors.ContentTypeNotSupportedError,
    errors.ExtensionSupportRequiredError,
    errors.InvalidParamsError,
    errors.InvalidRequestError,
    errors.JSONParseError,
    errors.MethodNotFoundError,
    errors.TaskNotFoundError,
    errors.UnsupportedOperationError,
    errors.VersionNotSupportedError,
)
_REPLY = Codec(Reply)
_NOT_RUNNING = (errors.TaskNotCancelableError, errors.TaskNotFoundError)


class InputRequired(UnknotError):
    """The agent's task is paused until it gets an answer.

    Send one with `call(answer, task_id=error.task_id)`, or end the task with `cancel`.

    Attributes:
        question: What the agent asks, as a `Reply`.
        task_id: The paused task.
        context_id: Its conversation.
    """

    def __init__(self, message: str = "", *, question: Reply | None = None) -> None:
        super().__init__(message, started=True)
        question = question or Reply()
        self.task_id = question.task_id
        self.context_id = question.context_id
        # A step's record keeps only an exception's plain attributes.
        self._question = _REPLY.encode(question)

    @property
    def question(self) -> Reply:
        question: Reply = _REPLY.decode(self._question)
        return question


class AuthRequired(InputRequired):
    """The agent's task is paused until it gets credentials, in the way that `question` says.

    If they reach it by another way than a message, go on with `call(task_id=error.task_id)`.
    """


class TaskFollower:
    """Owns what is known of the task: its ids, its status, and its artifacts so far."""

    def __init__(
        self, sdk: Client, exchange: Exchange, emit: Callable[[Any], None], *, fails_silently: bool
    ) -> None:
        """`fails_silently` says that a stream's early end may be the only sign of a failure."""
        self._fails_silently = fails_silently
        self._sdk = sdk
        self._exchange = exchange
        self._emit = emit
        self._task_id = self._context_id = ""
        self._status = TaskStatus()
        self._artifacts: dict[str, list[Part]] = {}
        self._answered = False
        self._named = asyncio.Event()

    async def run(self, request: SendMessageRequest, context: ClientCallContext) -> Reply:
        """Send the request, unless it has no parts, and wait for its task."""
        self._name(request.message.task_id, request.message.context_id)
        try:
            if request.message.parts:
                await self._send(request, context)
            await self._poll(context)
            return self._outcome()
        except UnknotError:
            raise
        except Exception as error:
            raise protocol_error(error, self._exchange, is_taken=self._is_taken()) from error
        finally:
            self._named.set()  # if no id has come, none will

    async def stop(self, running: asyncio.Task[Reply]) -> None:
        """End `run`, and cancel the task unless it has ended or paused by itself."""
        try:
            async with asyncio.timeout(CANCEL_SECONDS):
                if self._exchange.started is not False:
                    await self._named.wait()  # the cancel needs the id, which may be on its way
                running.cancel()
                if self._task_id and not self._is_over() and self._exchange.started is not False:
                    cancel = partial(self._sdk.cancel_task, CancelTaskRequest(id=self._task_id))
                    exchange = self._exchange.follow_up()
                    with suppress(*_NOT_RUNNING), exchange.current():
                        await repeat(cancel, exchange, Retries())
        except Exception as error:
            log.warning(
                "a task of %s may still be running, since it could not be cancelled (%s)",
                self._exchange.label,
                type(error).__name__,
            )
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def _send(self, request: SendMessageRequest, context: ClientCallContext) -> None:
        goes_on = bool(request.message.task_id)
        try:
            async for event in self._sdk.send_message(request, context=context):
                self._take(event)
                # A stream may open with the task as it stood, still paused for this very message.
                is_stale = goes_on and event.HasField("task") and self._is_paused()
                if self._is_over() and not is_stale:
                    return
                goes_on = False
        except Exception:
            # A proxy may cut a quiet stream while the task goes on.
            is_cut = isinstance(self._exchange.failure(), DomainUnreachable)
            if not (is_cut and self._status.state):
                raise

    async def _poll(self, context: ClientCallContext) -> None:
        async def get_task() -> Task:
            self._exchange.count_anew()
            request = GetTaskRequest(id=self._task_id, history_length=0)
            return await self._sdk.get_task(request, context=context)

        self._exchange.awaits_work = False
        clock = asyncio.get_running_loop().time
        pause, last, changed_at = 0.0, None, clock()
        while not self._is_over():
            if not self._task_id:
                raise DomainUnreachable(
                    f"{self._exchange.label} closed the connection without an answer", started=None
                )
            await asyncio.sleep(pause)
            pause = backoff(pause, _LONGEST_POLL_SECONDS, least=_FIRST_POLL_SECONDS)
            task = await repeat(get_task, self._exchange, Retries(polls=True))
            self._take_task(task)
            if task != last:
                last, changed_at = task, clock()
            elif self._fails_silently and clock() - changed_at >= SILENCE_SECONDS:
                raise DomainUnreachable(
                    f"{self._exchange.label} cut its stream, and the task has not changed in "
                    f"{SILENCE_SECONDS:g} s. An A2A 0.3 agent does that when it raises",
                    started=self._exchange.started,
                )

    def _take(self, event: StreamResponse) -> None:
        match event.WhichOneof("payload"):
            case "task":
                self._take_task(event.task)
            case "status_update":
                self._name(event.status_update.task_id, event.status_update.context_id)
                self._take_status(event.status_update.status)
            case "artifact_update":
                update = event.artifact_update
                self._name(update.task_id, update.context_id)
                if not update.append:
                    self._artifacts[update.artifact.artifact_id] = []
                self._add(update.artifact.artifact_id, list(update.artifact.parts))
            case "message":
                self._take_answer(event.message)

    def _take_task(self, task: Task) -> None:
        self._name(task.id, task.context_id)
        for artifact in task.artifacts:
            known, parts = self._artifacts.get(artifact.artifact_id, []), list(artifact.parts)
            if parts[: len(known)] != known:  # the agent has replaced it
                known.clear()
            self._add(artifact.artifact_id, parts[len(known) :])
        self._take_status(task.status)

    def _take_status(self, status: TaskStatus) -> None:
        self._status = status
        if status.state == TaskState.TASK_STATE_WORKING:
            self._exchange.note_started()
        elif status.state == TaskState.TASK_STATE_COMPLETED and not self._artifacts:
            self._take_answer(status.message)

    def _take_answer(self, message: Message) -> None:
        self._name(message.task_id, message.context_id)
        self._add("", list(message.parts))
        self._answered = True

    def _add(self, artifact_id: str, parts: list[Part]) -> None:
        self._exchange.note_started()
        if artifact_id not in self._artifacts:
            self._exchange.keep(len(artifact_id))
        self._exchange.keep(sum(part.ByteSize() + 1 for part in parts))
        self._artifacts.setdefault(artifact_id, []).extend(parts)
        for part in parts:
            self._emit(value_of(part))

    def _name(self, task_id: str, context_id: str) -> None:
        self._task_id, self._context_id = self._task_id or task_id, self._context_id or context_id
        if self._task_id:
            self._named.set()

    def _is_taken(self) -> bool:
        return bool(self._status.state or self._artifacts)

    def _is_paused(self) -> bool:
        return self._status.state in INTERRUPTED_TASK_STATES

    def _is_over(self) -> bool:
        return self._answered or self._is_paused() or self._status.state in TERMINAL_TASK_STATES

    def _outcome(self) -> Reply:
        state, label = self._status.state, self._exchange.label
        if self._answered or state == TaskState.TASK_STATE_COMPLETED:
            return reply_from(self._artifacts.values(), self._task_id, self._context_id)
        said = reply_from([self._status.message.parts], self._task_id, self._context_id)
        text = said.text[:MAX_ERROR_TEXT]
        if state == TaskState.TASK_STATE_INPUT_REQUIRED:
            raise InputRequired(f"{label} asks: {text}", question=said)
        if state == TaskState.TASK_STATE_AUTH_REQUIRED:
            raise AuthRequired(f"{label} needs credentials: {text}", question=said)
        if state == TaskState.TASK_STATE_CANCELED:
            reason = f"it was cancelled on that side. {text}".strip()
            raise remote_error(label, "TaskCanceled", reason, self._exchange.started)
        if (error := error_from(said.data, text, label)) is not None:
            raise error
        if state == TaskState.TASK_STATE_REJECTED:
            # A2A lets an agent reject a task after it has worked on it.
            raise CallDenied(
                f"{label} rejected the task: {text or 'it gave no reason'}",
                started=bool(self._exchange.started),
            )
        raise remote_error(label, "TaskFailed", text, started=True)


async def repeat(
    send: Callable[[], Awaitable[T]],
    exchange: Exchange,
    retries: Retries,
    closed: asyncio.Event | None = None,
    *,
    is_first: bool = False,
) -> T:
    """Make a request that does no harm if it runs twice, through failures that may pass.

    If a client's first request finds nobody, the address is likely wrong, so it fails at once.
    """
    while True:
        try:
            return await send()
        except Exception as error:
            may_pass = exchange.may_pass() or isinstance(error, errors.InternalError)
            if not may_pass or (is_first and exchange.found_nobody()):
                raise
            if not await retries.pause(exchange.not_before, closed or asyncio.Event()):
                raise
            is_first = False


def protocol_error(error: Exception, exchange: Exchange, *, is_taken: bool = False) -> UnknotError:
    """Our error for one that the SDK raised.

    `is_taken` says that the agent has shown a task. A later refusal then does not mean that the
    task never ran.
    """
    kind = type(error).__name__
    if is_taken and isinstance(error, errors.TaskNotFoundError):
        return DomainUnreachable(
            f"{exchange.label} no longer knows the task, as after a restart. It may have run",
            started=exchange.started,
        )
    if isinstance(error, _REFUSALS):
        return InvalidCall(
            f"{exchange.label} refused the request ({kind}): {text_of(error)}",
            started=is_taken and exchange.started,
        )
    return exchange.failure() or remote_error(
        exchange.label, kind, text_of(error), exchange.started
    )
