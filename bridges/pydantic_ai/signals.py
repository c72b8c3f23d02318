"""What an agent waits for from outside, as the signals of its run."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolDenied
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_ai.messages import ToolCallPart

from unknot import current_call, emit, receive, step


async def approvals(requests: DeferredToolRequests, timeout: float | None) -> DeferredToolResults:
    """Announce each call that needs approval in the feed, and wait for all the answers."""

    async def approval(call: ToolCallPart) -> bool | ToolDenied:
        signal = f"approve {call.tool_call_id}"
        await emit({"signal": signal, "tool": call.tool_name, "args": call.args_as_dict()})
        answer = await receive(signal, bool, timeout)
        return ToolDenied("Nobody approved this call in time.") if answer is None else answer

    answers = await asyncio.gather(*map(approval, requests.approvals))
    ids = (call.tool_call_id for call in requests.approvals)
    return requests.build_results(approvals=dict(zip(ids, answers, strict=True)))


class TokensAsSignals(ExternalEventWaiter):
    """For pydantic-ai's own waits, whose resume token is the name of a signal."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> Any:
        async def hand_out() -> tuple[str, Any]:
            token = f"{name} {current_call().key}"
            return token, await ask(token)

        token, answer = await step(f"{name}.ask", hand_out)
        if answer is None:
            answer = await receive(token, object, timeout.total_seconds() if timeout else None)
        if answer is None:
            raise ExternalEventError(f"no answer to {name!r} came")
        return answer
