"""The capability: what pydantic-ai asks of a durable engine, answered with runs."""

import copy
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    HandleDeferredToolCalls,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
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
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, FunctionToolset

from unknot.actors.api.runs import branch, emit, in_run, sleep
from unknot.bridges.pydantic_ai.signals import TokensAsSignals, approvals
from unknot.bridges.pydantic_ai.steps import Steps, agent_run, current_agent_run
from unknot.core.checks import require_positive
from unknot.core.errors import RunCancelled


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
        cancellation_error_types=(RunCancelled,),
        _records_unit_failures=True,
    )
    _records_wrapper_toolset_leaves = True
    _delivers_failed_unit_side_effects = True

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

    def get_durable_operation_backend(self) -> Steps:
        return Steps(self.name)

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not in_run():
            return await handler()
        async with agent_run(self.name, ctx):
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

    def _rolls_up_child_workflow_usage(self) -> bool:
        return True

    # Steps run in the process of their run, so models and toolsets need not be registered.

    @property
    def _registered_models(self) -> dict[str, Model]:
        agent = current_agent_run.get()
        return super()._registered_models | ({"this run's": agent.model} if agent else {})

    def _wrap_and_register_leaf(
        self, ts: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT]:
        return ts

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT] | None:
        numbers = itertools.count(1)

        def in_steps(leaf: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
            if not leaf._executes_tools:
                return leaf
            needs_id = leaf._explicit_id is None and not isinstance(leaf, FunctionToolset)
            if not needs_id and (wrapped := self._wrap_leaf_toolset(leaf)) is not None:
                return wrapped
            # pydantic-ai can make steps of any toolset that a dynamic one with an id gives it.
            id = leaf._explicit_id or f"<{next(numbers)}>"
            return self._build_dynamic_toolset(
                DynamicToolset(leaf.toolset_func, per_run_step=leaf.per_run_step, id=id)
                if isinstance(leaf, DynamicToolset)
                else DynamicToolset(lambda _: leaf, per_run_step=False, id=id)
            )

        return toolset.visit_and_replace(in_steps) if in_run() else None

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
        returns_them = ctx.agent is not None and ctx.agent._output_schema.allows_deferred_tools
        if not in_run() or returns_them or not requests.approvals:
            return None
        return await approvals(requests, self._approval_timeout)

    def external_event_waiter(self) -> TokensAsSignals:
        return TokensAsSignals()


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
