"""A pydantic-ai agent inside a run, with each model request and tool call as a step.

pydantic-ai's `durable_exec` finds the units of work and turns their results into JSON. This module
gives each unit a place in the run that does not depend on the order in which units begin.
"""

import asyncio
import copy
import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, Final

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDenied
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    HandleDeferredToolCalls,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    record_durable_unit,
    replay_scope,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from pydantic_ai.models import Model
from pydantic_ai.run import AgentRunResult
from pydantic_ai.tools import AgentDepsT

from unknot.actors.api.runs import branch, emit, in_run, receive, sleep, step
from unknot.core.checks import require_positive
from unknot.core.errors import RunCancelled

__all__ = ["Durability"]

_NO_CONFIG: Final = RoleBasedOperationConfig[None](
    model=None, event=None, capability=None, tool=None
)


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """A capability that makes an agent's model requests and tool calls the steps of a run.

        agent = pydantic_ai.Agent(model, tools=[...], capabilities=[Durability()])

    Outside a run it changes nothing. Inside one, a tool that needs approval emits
    `{"signal": ..., "tool": ..., "args": ...}`, and waits for True or False under that signal.

    Args:
        emit_text: Streams each model request, and emits each piece of its text as a `str`.
        approval_timeout: After this many seconds with no signal, the tool's call is denied.
        models: Instances of other models that a run may choose, by name.
        event_stream_handler: Gets the agent's events inside steps, so a replay repeats none.
        name: Begins the name of each step. By default it is the agent's name, or "agent".
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="unknot",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",  # a replay does not connect
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        cancellation_error_types=(RunCancelled,),
        _records_unit_failures=True,
    )

    def __init__(
        self,
        *,
        emit_text: bool = False,
        approval_timeout: float | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        if approval_timeout is not None:
            require_positive("approval_timeout", approval_timeout)
        self._emits_text, self._approval_timeout = emit_text, approval_timeout

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        return super(Durability, named).for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return in_run()

    def get_durable_operation_backend(self) -> "_Steps":
        return _Steps(
            agent_name=self.name, default_model_id=self.default_model_id, config=_NO_CONFIG
        )

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not in_run():
            return await handler()
        with branch(self.name), replay_scope():
            return await super().wrap_run(ctx, handler=handler)

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, call: ToolCallPart, **rest: Any
    ) -> Any:
        if not in_run():
            return await super().wrap_tool_execute(ctx, call=call, **rest)
        with branch(f"{ctx.run_step} {call.tool_name} {call.tool_call_id}"):
            return await super().wrap_tool_execute(ctx, call=call, **rest)

    async def durable_sleep(self, seconds: float) -> None:
        await sleep(max(seconds, 0))

    # Text to the feed.

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """This is what makes pydantic-ai stream its requests."""
        return super().has_wrap_run_event_stream or (self._emits_text and in_run())

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT] | None:
        own = super()._model_stream_event_handler()

        async def handle(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
            passing = _emitting_text(events)
            if own is not None:
                await own(ctx, passing)
            async for _ in passing:
                pass

        return handle if self._emits_text else own

    # Approvals.

    def get_ordering(self) -> CapabilityOrdering:
        """An agent's own handler of deferred calls is asked first."""
        ordering = super().get_ordering()
        return replace(ordering, wrapped_by=(*ordering.wrapped_by, HandleDeferredToolCalls))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not in_run() or not requests.approvals:
            return None
        answers = await asyncio.gather(*map(self._approval, requests.approvals))
        ids = (call.tool_call_id for call in requests.approvals)
        return requests.build_results(approvals=dict(zip(ids, answers, strict=True)))

    async def _approval(self, call: ToolCallPart) -> bool | ToolDenied:
        signal = f"approve {call.tool_call_id}"
        await emit({"signal": signal, "tool": call.tool_name, "args": call.args_as_dict()})
        answer = await receive(signal, bool, self._approval_timeout)
        return ToolDenied("Nobody approved this call in time.") if answer is None else answer


class _Steps(JournalCallableOperationBackend[None]):
    """Carries out each of pydantic-ai's units of work as a step."""

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        executed = False

        async def unit() -> str:
            nonlocal executed
            executed = True
            return json.dumps(await body())

        try:
            return json.loads(await step(name, unit))
        finally:
            record_durable_unit(executed=executed)  # so that a replay is not traced again


async def _emitting_text(
    events: AsyncIterable[AgentStreamEvent],
) -> AsyncIterator[AgentStreamEvent]:
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ) if text:
                await emit(text)
        yield event
