"""Stands in for a model, so that the example runs offline. It sees only the messages."""

import json
import re
from collections.abc import AsyncIterator

from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel


async def respond(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator:
    parts = [part for message in messages for part in message.parts]
    prompts = [part.content for part in parts if isinstance(part, UserPromptPart)]
    if isinstance(parts[-1], ToolReturnPart):
        reply = f"I am sorry about that. {parts[-1].model_response_object()['note']}"
    elif request := re.search(r"refund \$(\d+) for order (\w+)", prompts[-1], re.IGNORECASE):
        arguments = {"order": request[2], "cents": 100 * int(request[1])}
        yield {0: DeltaToolCall("request_refund", json.dumps(arguments))}
        return
    else:
        reply = f"This is your message number {len(prompts)}. The first was: {prompts[0]}"
    for word in re.findall(r"\S+\s*", reply):
        yield word


SCRIPTED = FunctionModel(stream_function=respond)
