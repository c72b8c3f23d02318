"""The SDK's request handler, which is left every task that is not a run."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from a2a.helpers import new_message
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.request_handler import validate_request_params
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    ListTasksResponse,
    Message,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from a2a.utils.errors import (
    A2AError,
    InternalError,
    InvalidParamsError,
    TaskNotFoundError,
    UnsupportedOperationError,
)
from a2a.utils.task import apply_history_length
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]

from unknot import Run
from unknot.bridges.a2a.executor import HEADERS, CheckedRequests, Executor, call_of, check_message
from unknot.bridges.a2a.messages import error_parts, metadata_of, read_call
from unknot.bridges.a2a.runs import RunTask, is_over, name_of, new_task_id, read_task_id, run_id_of
from unknot.bridges.a2a.sla import SLA_EXTENSION
from unknot.bridges.a2a.store import BoundedTaskStore, caller_of
from unknot.bridges.outside.failures import explain
from unknot.bridges.outside.gateway import Gateway, Headers, start_apart
from unknot.bridges.outside.skills import Skill
from unknot.core.errors import CallDenied, InvalidCall, RunNotFound, UnknotError


class Requests(DefaultRequestHandler):
    """Answers for a run's task from the run itself, so any process can, at any time."""

    def __init__(self, gateway: Gateway, for_text: Skill | None, card: AgentCard) -> None:
        self._gateway = gateway
        self._for_text = for_text
        self._listed = BoundedTaskStore()
        executor, checks = Executor(gateway, for_text), CheckedRequests()
        super().__init__(executor, self._listed, card, request_context_builder=checks)

    @validate_request_params
    async def on_message_send(
        self, params: SendMessageRequest, context: ServerCallContext
    ) -> Message | Task:
        with _as_a2a_errors():
            if (taken := await self._take(params, context)) is None:
                reply: Message | Task = await super().on_message_send(params, context)
                return reply
            shown, task, _ = taken
            if task is not None and not params.configuration.return_immediately:
                async with aclosing(task.watch(_headers(params, context), None)) as changes:
                    async for change in changes:
                        shown = change if isinstance(change, Task) else shown
            return shown

    @validate_request_params
    async def on_message_send_stream(
        self, params: SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _as_a2a_errors():
            taken = await self._take(params, context)
        events = (
            super().on_message_send_stream(params, context)
            if taken is None
            else _events(*taken, _headers(params, context))
        )
        async with aclosing(events):
            async for event in events:
                yield event

    async def on_subscribe_to_task(
        self, params: SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _as_a2a_errors():
            if (task := await self._find(params.id, context)) is None:
                events = super().on_subscribe_to_task(params, context)
            elif is_over(shown := await task.get()):
                raise UnsupportedOperationError("the task has ended: get it instead")
            else:
                if shown.status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
                    # Clients stop reading at that state, so it must come after the feed.
                    shown.status.CopyFrom(TaskStatus(state=TaskState.TASK_STATE_WORKING))
                events = _events(shown, task, 0, context.state[HEADERS])
        async with aclosing(events):
            async for event in events:
                yield event

    async def on_get_task(self, params: GetTaskRequest, context: ServerCallContext) -> Task | None:
        with _as_a2a_errors():
            task = await self._find(params.id, context)
            return await (super().on_get_task(params, context) if task is None else task.get())

    async def on_cancel_task(
        self, params: CancelTaskRequest, context: ServerCallContext
    ) -> Task | None:
        with _as_a2a_errors():
            task = await self._find(params.id, context)
            return await (
                super().on_cancel_task(params, context) if task is None else task.cancel()
            )

    async def on_list_tasks(
        self, params: ListTasksRequest, context: ServerCallContext
    ) -> ListTasksResponse:
        async def refresh(task_id: str) -> None:
            with suppress(A2AError, UnknotError):  # it is listed as it was last seen
                if (task := await self._find(task_id, context)) is not None:
                    await self._listed.remember(await task.get(), context)

        await asyncio.gather(*map(refresh, self._listed.open_runs(context)))
        page: ListTasksResponse = await super().on_list_tasks(params, context)
        return page

    async def _take(
        self, params: SendMessageRequest, context: ServerCallContext
    ) -> tuple[Task, RunTask | None, int] | None:
        """Start or signal a run: the task as it stands, its run, and where the feed's news begin.

        None if the message is for no run.
        """
        message = params.message
        check_message(message)
        if not message.task_id:
            return await self._start(params, context)
        if (task := await self._find(message.task_id, context)) is None:
            return None
        if message.context_id not in ("", task.context_id):
            raise InvalidParamsError("the contextId is not that of the task: leave it out")
        offset = await task.answer(message)
        working = TaskStatus(state=TaskState.TASK_STATE_WORKING)
        return Task(id=task.id, context_id=task.context_id, status=working), task, offset

    async def _start(
        self, params: SendMessageRequest, context: ServerCallContext
    ) -> tuple[Task, RunTask | None, int] | None:
        message = params.message
        if not any(skill.is_run for skill in self._gateway.skills.values()):
            return None
        try:
            skill, arguments = read_call(message, self._gateway, self._for_text)
        except InvalidCall:
            return None  # the executor rejects it
        if not skill.is_run or SLA_EXTENSION in _metadata(params):
            return None
        name = name_of(message)  # so that a resent message finds the run that it started
        context_id = message.context_id or str(uuid.UUID(name))
        task_id = new_task_id(skill.name, name, context_id)
        headers = _headers(params, context)
        call = call_of(context, headers, skill, arguments, task_id, context_id)
        shown = Task(id=task_id, context_id=context_id, history=[message])
        shown.status.state, task = TaskState.TASK_STATE_SUBMITTED, None
        try:
            run = await self._gateway.start(call, run_id_of(task_id))
            task = RunTask(task_id, context_id, skill, run)
        except UnknotError as error:
            said = new_message(error_parts(error), context_id, task_id, Role.ROLE_AGENT)
            never_began = error.started is False
            state = TaskState.TASK_STATE_REJECTED if never_began else TaskState.TASK_STATE_FAILED
            shown.status.CopyFrom(TaskStatus(state=state, message=said))
        if task is not None or await self._listed.get(task_id, context) is None:
            await self._listed.remember(shown, context)  # a failed resend must not hide the run
        return apply_history_length(shown, params.configuration), task, 0

    async def _find(self, task_id: str, context: ServerCallContext) -> RunTask | None:
        """The handle is made as the request's own caller, so it finds no run of another."""
        if (named := read_task_id(task_id)) is None:
            return None
        skill, context_id = self._gateway.skills.get(named[0]), named[1]
        if skill is None or not skill.is_run:
            raise TaskNotFoundError
        listed = await self._listed.get(task_id, context)
        if listed is not None and listed.status.state == TaskState.TASK_STATE_REJECTED:
            return None  # it has no run

        async def handle() -> Run[Any]:
            method = await self._gateway.method(caller_of(context), skill, context_id)
            return Run(method, run_id_of(task_id))

        return RunTask(task_id, context_id, skill, await start_apart(handle, ()))


async def _events(
    first: Task, task: RunTask | None, after: int, headers: Headers
) -> AsyncGenerator[Event]:
    yield first
    if task is None:
        return
    ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
    # The run goes on through an outage. An error would tell the client otherwise, while a stream
    # that only ends makes it ask again.
    with suppress(UnknotError):
        async with aclosing(task.watch(headers, after)) as changes:
            async for change in changes:
                for artifact in change.artifacts if isinstance(change, Task) else ():
                    yield TaskArtifactUpdateEvent(artifact=artifact, last_chunk=True, **ids)
                status = change.status if isinstance(change, Task) else change
                yield TaskStatusUpdateEvent(status=status, **ids)


def _metadata(params: SendMessageRequest) -> Any:
    return metadata_of(MessageToDict(params.metadata), params.message)


def _headers(params: SendMessageRequest, context: ServerCallContext) -> Headers:
    return [*_metadata(params).items(), *context.state[HEADERS]]


@contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except (RunNotFound, CallDenied):
        raise TaskNotFoundError from None
    except UnknotError as error:
        raise InternalError(explain(error)) from None
