"""A task that is one call, and lives in this process."""

from collections import Counter
from contextlib import aclosing

from a2a.helpers import new_task
from a2a.server.agent_execution import AgentExecutor, RequestContext, SimpleRequestContextBuilder
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Message, SendMessageRequest, Task, TaskState
from a2a.utils.errors import (
    ContentTypeNotSupportedError,
    InvalidParamsError,
    UnsupportedOperationError,
)

from unknot.bridges.a2a.messages import RESULT, error_parts, metadata_of, read_call, reply_part
from unknot.bridges.a2a.sla import SLA_EXTENSION, read_proposal
from unknot.bridges.a2a.store import caller_of
from unknot.bridges.outside.gateway import Gateway, Headers, OutsideCall
from unknot.bridges.outside.skills import Arguments, Skill
from unknot.core.errors import CallDenied, UnknotError

MAX_OPEN_TASKS = 1024
MAX_CONTEXT_BYTES = 1024
HEADERS = "unknot.headers"
"""The key of a request's headers in its call context's state. The SDK's own copy drops repeats."""


def check_message(message: Message) -> None:
    """Refuse it before it makes a task, where A2A has an error for the mistake."""
    if any(part.WhichOneof("content") in ("raw", "url") for part in message.parts):
        raise ContentTypeNotSupportedError(
            "this agent takes no files: send text, or a data part with the bytes as base64"
        )
    if len(message.context_id.encode()) > MAX_CONTEXT_BYTES:
        raise InvalidParamsError(f"a contextId may be {MAX_CONTEXT_BYTES:,} bytes long")


def call_of(
    context: ServerCallContext,
    headers: Headers,
    skill: Skill,
    arguments: Arguments,
    task_id: str,
    context_id: str,
) -> OutsideCall:
    baggage = {"a2a.task_id": task_id, "a2a.context_id": context_id}
    return OutsideCall(caller_of(context), headers, skill, arguments, None, context_id, baggage)


class CheckedRequests(SimpleRequestContextBuilder):
    """Refuses a second message to a task that is no run."""

    async def build(
        self,
        context: ServerCallContext,
        params: SendMessageRequest | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        task: Task | None = None,
    ) -> RequestContext:
        if task_id is not None:  # the SDK would queue the message behind the call
            raise UnsupportedOperationError("a task takes one message: send this without a taskId")
        return await super().build(context, params, task_id, context_id, task)


class Executor(AgentExecutor):
    """Runs each task that the SDK makes as one call through the gateway."""

    def __init__(self, gateway: Gateway, for_text: Skill | None) -> None:
        self._gateway = gateway
        self._for_text = for_text
        self._open: Counter[str] = Counter()

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = _updater(context, event_queue)
        history = [context.message] if context.message else []
        await event_queue.enqueue_event(
            new_task(task.task_id, task.context_id, TaskState.TASK_STATE_SUBMITTED, history=history)
        )
        caller = caller_of(context.call_context)
        self._open[caller] += 1
        try:
            await self._run(caller, context, task)
        except Exception as error:
            never_began = isinstance(error, UnknotError) and error.started is False
            finish = task.reject if never_began else task.failed
            await finish(task.new_agent_message(error_parts(error)))
        else:
            await task.complete()
        finally:
            self._open[caller] -= 1

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """Mark the task as cancelled. The SDK then cancels `execute`, which reaches the turn."""
        await _updater(context, event_queue).cancel()

    async def _run(self, caller: str, context: RequestContext, task: TaskUpdater) -> None:
        if self._open[caller] > MAX_OPEN_TASKS:
            raise CallDenied(
                f"domain {caller} has {MAX_OPEN_TASKS:,} tasks open, which is the limit: "
                "let some finish first"
            )
        assert context.message is not None
        skill, arguments = read_call(context.message, self._gateway, self._for_text)
        metadata = metadata_of(context.metadata, context.message)
        headers = [*metadata.items(), *context.call_context.state[HEADERS]]
        delegated = read_proposal(metadata[SLA_EXTENSION]) if SLA_EXTENSION in metadata else None
        call = call_of(
            context.call_context, headers, skill, arguments, task.task_id, task.context_id
        )._replace(delegated=delegated)
        await task.start_work()
        if not skill.streams:
            reply = await self._gateway.call(call)
            await task.add_artifact([reply_part(skill, reply)], RESULT, last_chunk=True)
            return
        begun = False
        async with aclosing(self._gateway.stream(call)) as batches:
            # An item is not held back to learn whether it is the last, and a chunk must have a
            # part. So a stream that ends after a pause has no last chunk, only the task's status.
            async for batch, ended in batches:
                parts = [reply_part(skill, item) for item in batch]
                await task.add_artifact(parts, RESULT, append=begun, last_chunk=ended)
                begun = True


def _updater(context: RequestContext, event_queue: EventQueue) -> TaskUpdater:
    return TaskUpdater(event_queue, str(context.task_id), str(context.context_id))
