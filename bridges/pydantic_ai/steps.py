"""pydantic-ai's units of work as steps, each in a place that does not depend on timing.

pydantic-ai's `durable_exec` finds the units and turns their results into JSON. An agent run is a
branch named by its prompt, and each of its tool calls is a branch within that.
"""

import copy
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BoundDurableOperation,
    DurableOperation,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    record_durable_unit,
    replay_scope,
)
from pydantic_ai.durable_exec._toolset import record_child_workflow_usage
from pydantic_ai.durable_exec._utils import mark_streamed_before_failing, streamed_before_failing
from pydantic_ai.messages import ModelResponse, TextContent, UserPromptPart

from unknot.actors.api.runs import branch, step
from unknot.core.errors import RunCancelled

_NO_CONFIG: Final = RoleBasedOperationConfig[None](
    model=None, event=None, capability=None, tool=None
)
_STREAMED: Final = "_unknot_streamed"
"""On the error that ended a stream: its response so far, as text, which a step can store."""


@dataclass
class AgentRun:
    """One call of `agent.run`, inside a run."""

    model: Any
    cancelled: RunCancelled | None = None


current_agent_run: Final[ContextVar[AgentRun | None]] = ContextVar("agent run", default=None)


@asynccontextmanager
async def agent_run(name: str, ctx: RunContext[Any]) -> AsyncIterator[None]:
    """The branch of one agent run.

    Its prompt names it, so parallel ones find their own steps in whatever order they begin. But
    then a prompt that differs at a replay would do everything again. So a branch that is new also
    claims its position among the agent's runs, and the run is paused if another prompt has that.
    """
    position, prompt = branch(name), _digest_of_prompts(ctx)

    async def claim(prompt: str) -> None:
        """The step's argument is all that matters."""

    async def begin() -> None:
        with position:
            await step(f"{name}__prompt", claim, prompt)

    token = current_agent_run.set(AgentRun(ctx.model))
    try:
        with branch(f"{name} {prompt}"), replay_scope():
            await step(f"{name}__begin", begin)
            yield
    finally:
        current_agent_run.reset(token)


def _digest_of_prompts(ctx: RunContext[Any]) -> str:
    """Of all that the user has said. Whole messages would not do, since they hold timestamps."""
    parts = (part for message in ctx.messages for part in message.parts)
    prompts = [*(part.content for part in parts if isinstance(part, UserPromptPart)), ctx.prompt]

    def describe(item: object) -> str:
        if isinstance(item, TextContent):
            return item.content
        return getattr(item, "identifier", type(item).__name__)

    return hashlib.sha256(json.dumps(prompts, default=describe).encode()).hexdigest()


class Steps(JournalCallableOperationBackend[None]):
    """Carries out each unit as a step."""

    def __init__(self, agent_name: str) -> None:
        super().__init__(agent_name=agent_name, config=_NO_CONFIG)
        self._request = f"{agent_name}__model.request"

    def bind(
        self, operation: DurableOperation[Any, Any, Any]
    ) -> BoundDurableOperation[Any, Any, Any]:
        if isinstance(operation.operation_id, ToolsetCallToolId):
            operation = replace(operation, handler=partial(_with_own_usage, operation.handler))
        return super().bind(operation)

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: None,
    ) -> object:
        agent, place = current_agent_run.get() or AgentRun(None), None
        if isinstance(operation_id, ModelRequestId):
            if agent.cancelled is not None:  # a hook that hands tools' errors to the model took it
                raise agent.cancelled
            name = self._request  # a deploy may change the model, or begin to stream
        elif isinstance(operation_id, EventStreamHandlerId):
            (event,) = cache_key  # parallel tools' events come in another order at a replay
            place = branch(f"{event.event_kind} {getattr(event, 'tool_call_id', '')}")
        try:
            with place or nullcontext():
                return await _as_step(name, body)
        except RunCancelled as error:
            agent.cancelled = error
            raise


async def _as_step(name: str, body: Callable[[], Awaitable[object]]) -> object:
    executed = False

    async def unit() -> str:
        nonlocal executed
        executed = True
        try:
            return json.dumps(await body())
        except Exception as error:
            if (response := streamed_before_failing(error)) is not None:
                vars(error)[_STREAMED] = json.dumps(JSON_CODEC.dump(ModelResponse, response))
            raise

    try:
        return json.loads(await step(name, unit))
    except Exception as error:
        # Without this a replay would fall back to another model where the first pass did not.
        if (text := vars(error).pop(_STREAMED, None)) is not None:
            mark_streamed_before_failing(error, JSON_CODEC.load(ModelResponse, json.loads(text)))
        raise
    finally:
        record_durable_unit(executed=executed)  # so that a replay is not traced again


async def _with_own_usage(handler: Callable[[Any], Awaitable[Any]], params: Any) -> Any:
    """A tool's call, whose result holds what its sub-agents used, so that a replay counts that too.

    It counts on a copy, since parallel tools would otherwise each record the others' usage.
    """
    ctx = replace(params.ctx, usage=copy.deepcopy(params.ctx.usage))
    return await record_child_workflow_usage(ctx, handler(replace(params, ctx=ctx)))
