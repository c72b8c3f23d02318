"""Stand-ins for a model and a warehouse, so that the example runs offline."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel


async def find_order(order: str) -> str:
    """Find out where an order is."""
    await asyncio.sleep(60 if order.startswith("Z") else 0.3)  # slow enough to try Stop
    return f"Order {order} left our warehouse yesterday, and should reach you within two days."


def scripted_model(word_seconds: float) -> FunctionModel:
    """It sees only the messages. It prints each request, so you can see which are made again."""

    async def respond(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator:
        parts = [part for message in messages for part in message.parts]
        prompts = [part.content for part in parts if isinstance(part, UserPromptPart)]
        prompts = [each for each in prompts if not each.startswith("<system>")] or prompts  # notes
        print(f"model request: {parts[-1].part_kind} of {prompts[-1][:40]!a}", flush=True)
        if isinstance(result := parts[-1], ToolReturnPart):
            answer = "I cannot refund that." if result.outcome == "retried" else result.content
            reply = f"Thank you for waiting. {answer}"
        elif asked := re.search(r"refund \$(\d{1,40}) for order (\w+)", prompts[-1], re.I):
            arguments = {"order": asked[2], "cents": 100 * int(asked[1])}
            yield {0: DeltaToolCall("refund", json.dumps(arguments))}
            return
        elif asked := re.search(r"order (\w+)", prompts[-1], re.I):
            yield {0: DeltaToolCall("find_order", json.dumps({"order": asked[1]}))}
            return
        else:
            reply = f"This is your message number {len(prompts)}. The first was: {prompts[0]}"
        for word in re.findall(r"\S+\s*", reply):
            yield word
            await asyncio.sleep(word_seconds)

    return FunctionModel(stream_function=respond)
