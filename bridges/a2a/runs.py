"""A task that is a run. The bridge keeps nothing that it needs: the task's id finds the run."""

import asyncio
import base64
import hashlib
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Final

import msgspec
from a2a.helpers import new_data_part, new_message, new_text_part
from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import InvalidParamsError, TaskNotCancelableError, UnsupportedOperationError

from unknot import Retracted, Run, RunStatus
from unknot.bridges.a2a.messages import RESULT, error_parts, read_signal, reply_part
from unknot.bridges.json_values import writer_of
from unknot.bridges.outside.gateway import Headers, start_apart
from unknot.bridges.outside.skills import Skill
from unknot.core.backoff import backoff
from unknot.core.errors import ActorNotFound, InvalidCall, RunCancelled, UnknotError

FEED: Final = "urn:unknot:a2a:feed:v1"
"""The key of an item's offset, or of the offsets taken back, in a status message's metadata."""

_PREFIX: Final = "run"
_UNIQUE_FROM: Final = 16
_FIRST_POLL_SECONDS: Final = 0.02
_LONGEST_POLL_SECONDS: Final = 1.0
_CATCH_UP_SECONDS: Final = 1.0
"""A follower is not shown a retraction of items that it never saw, so it may stay one behind."""
_CANCEL_SECONDS: Final = 5.0
_READ_AHEAD: Final = 64
_write_item: Final = writer_of(Any)


def name_of(message: Message) -> str:
    """A name that a message has again when it is resent, and that no other message has.

    Clients may share a caller's domain. So an id such as "1" is not taken to be unique.
    """
    if len(message.message_id) < _UNIQUE_FROM:
        return uuid.uuid4().hex
    same = Message(message_id=message.message_id, parts=message.parts)
    return hashlib.sha256(same.SerializeToString(deterministic=True)).hexdigest()[:32]


def new_task_id(skill: str, name: str, context_id: str) -> str:
    context = base64.urlsafe_b64encode(context_id.encode()).decode().rstrip("=")
    return f"{_PREFIX}.{skill}.{name}.{context}"


def read_task_id(task_id: str) -> tuple[str, str] | None:
    """The skill and the context id, if it is in the form of a run's task."""
    match task_id.split(".", 3):
        case [prefix, skill, _, context] if prefix == _PREFIX:
            with suppress(ValueError):
                return skill, base64.urlsafe_b64decode(context + "==").decode()
    return None


def run_id_of(task_id: str) -> str:
    """Of the whole id, so that one with an altered context names no run."""
    return "a2a-" + hashlib.sha256(task_id.encode()).hexdigest()


class RunTask:
    """Shows a run as a task. Its methods raise what those of `Run` do, and A2A's own errors."""

    def __init__(self, task_id: str, context_id: str, skill: Skill, run: Run[Any]) -> None:
        self.id = task_id
        self.context_id = context_id
        self._skill = skill
        self._run = run

    async def get(self) -> Task:
        return await self._show(await self._run.status())

    async def cancel(self) -> Task:
        """A handler may catch the cancellation and go on, so the task may still be working."""
        if is_over(await self.get()):
            raise TaskNotCancelableError
        await self._run.cancel()
        await asyncio.wait([ending := self._ending(())], timeout=_CANCEL_SECONDS)
        ending.cancel()
        return await self.get()

    async def answer(self, message: Message) -> int:
        """Send the message as a signal. Returns the feed's offset from before that."""
        status = await self._run.status()
        if status.state in ("done", "failed", "cancelled"):
            raise UnsupportedOperationError("the task has ended: send this without a taskId")
        try:
            name, value = read_signal(message, status.waits_for)
            key = name_of(message)
            try:
                await self._run.signal(name, value, key=key)
            except InvalidCall as misfit:
                await self._run.signal(name, _spelled(value, misfit), key=key)
        except InvalidCall as error:
            raise InvalidParamsError(str(error)) from None
        return status.offset

    async def watch(self, headers: Headers, after: int | None) -> AsyncGenerator[Task | TaskStatus]:
        """The feed's items past `after`, if it is given, and then the task as it ends or pauses.

        A status is also given when a queued run begins.
        """
        items: asyncio.Queue[tuple[int, Any]] = asyncio.Queue(_READ_AHEAD)
        news = asyncio.Event()

        async def follow() -> None:
            if after is not None:
                with suppress(UnknotError):  # the next status says what is wrong
                    async with aclosing(self._run.follow(after)) as feed:  # type: ignore[type-var]
                        async for each in feed:
                            await items.put(each)
                            news.set()

        following, ending = start_apart(follow, ()), self._ending(headers)
        for each in (following, ending):
            each.add_done_callback(lambda _: news.set())
        clock = asyncio.get_running_loop().time
        seen, pause, due, has_begun, has_ended = after or 0, 0.0, 0.0, False, False
        stopped: RunStatus | None = None
        try:
            while True:
                if stopped is None and (clock() >= due or has_ended != ending.done()):
                    has_ended, status = ending.done(), await self._poll(ending)
                    pause = backoff(pause, _LONGEST_POLL_SECONDS, least=_FIRST_POLL_SECONDS)
                    due = clock() + pause
                    if _has_stopped(status):
                        stopped, due = status, clock() + _CATCH_UP_SECONDS
                    elif status.state != "queued" and not has_begun:
                        has_begun = True
                        yield TaskStatus(state=TaskState.TASK_STATE_WORKING)
                news.clear()
                for _ in range(items.qsize()):
                    seen, item = items.get_nowait()
                    yield self._status_of_item(seen, item)
                    due = due if stopped is None else clock() + _CATCH_UP_SECONDS
                has_all = following.done() or clock() >= due
                if stopped is not None and items.empty() and (has_all or seen >= stopped.offset):
                    yield await self._show(stopped)
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await news.wait()
        finally:
            following.cancel()
            ending.cancel()

    async def _poll(self, ending: asyncio.Task[None]) -> RunStatus:
        """Unlike a new question, the wait for the end outlasts a restart of the run's domain."""
        pause = 0.0
        while not ending.done():
            with suppress(ActorNotFound):
                return await self._run.status()
            pause = backoff(pause, _LONGEST_POLL_SECONDS, least=_FIRST_POLL_SECONDS)
            await asyncio.wait([ending], timeout=pause)
        return await self._run.status()

    def _ending(self, headers: Headers) -> asyncio.Task[None]:
        """It waits in the client's chain, so that a knot through the client is found."""

        async def wait() -> None:
            with suppress(Exception):
                await self._run.result()

        return start_apart(wait, headers)

    async def _show(self, status: RunStatus) -> Task:
        task = Task(id=self.id, context_id=self.context_id)
        state, parts = TaskState.TASK_STATE_WORKING, []
        if status.state in ("done", "failed", "cancelled"):
            try:
                reply = self._skill.write(await self._run.result())
                task.artifacts.append(
                    Artifact(artifact_id=RESULT, parts=[reply_part(self._skill, reply)])
                )
                state = TaskState.TASK_STATE_COMPLETED
            except Exception as error:
                if _is_about_asking(error):
                    raise
                is_cancelled = status.state == "cancelled" and isinstance(error, RunCancelled)
                state = (
                    TaskState.TASK_STATE_CANCELED if is_cancelled else TaskState.TASK_STATE_FAILED
                )
                parts = error_parts(error)
        elif status.state == "queued":
            state = TaskState.TASK_STATE_SUBMITTED
        elif status.state == "paused":
            parts = [new_text_part(f"the run is paused until its owner mends it: {status.reason}")]
        elif _has_stopped(status):
            state, parts = TaskState.TASK_STATE_INPUT_REQUIRED, await self._question(status)
        task.status.CopyFrom(self._status(state, parts))
        return task

    async def _question(self, status: RunStatus) -> list[Part]:
        """The feed's last item comes first if it is text, since a client may have had no stream."""
        text = f"waiting for: {', '.join(status.waits_for)}"
        if status.offset:
            async with aclosing(self._run.follow(status.offset - 1)) as feed:  # type: ignore[type-var]
                _, last = await anext(feed, (0, None))
            text = f"{last}\n{text}" if isinstance(last, str) else text
        return [new_text_part(text), new_data_part({"signals": status.waits_for})]

    def _status_of_item(self, offset: int, item: Any) -> TaskStatus:
        about: dict[str, Any] = {"offset": offset}
        if isinstance(item, Retracted):
            about["retracted"] = list(item.offsets)
            parts = [new_data_part({"retracted": about["retracted"]})]
        else:
            try:
                parts = [reply_part(self._skill, _write_item(item))]
            except Exception as error:  # one item that A2A cannot carry must not hide the rest
                parts = error_parts(error)
        status = self._status(TaskState.TASK_STATE_WORKING, parts)
        status.message.message_id = f"{run_id_of(self.id)}-{offset}"
        status.message.metadata[FEED] = about
        return status

    def _status(self, state: TaskState, parts: list[Part]) -> TaskStatus:
        said = new_message(parts, self.context_id, self.id, Role.ROLE_AGENT) if parts else None
        return TaskStatus(state=state, message=said)


def is_over(task: Task) -> bool:
    return task.status.state in TERMINAL_TASK_STATES


def _has_stopped(status: RunStatus) -> bool:
    """Whether it has ended, or can go on only when somebody acts."""
    if status.state == "waiting":
        return bool(status.waits_for)
    return status.state not in ("queued", "running")


def _is_about_asking(error: Exception) -> bool:
    """Whether the outcome could not be fetched, as opposed to being this error."""
    is_ours = isinstance(error, UnknotError) and error.arose == "call"
    return is_ours and not isinstance(error, InvalidCall | RunCancelled)


def _spelled(value: object, misfit: InvalidCall) -> Any:
    """What a text such as "true" or "3" spells, for a run that receives no text."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    raise misfit
