"""One way to run a scripted agent on each of the real libraries.

A script is given the tool results so far. It returns its answer, or the (name, arguments) of the
tools to call in parallel.
"""

import asyncio
from itertools import count

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai import Agent
from pydantic_ai.messages import (
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models.function import FunctionModel

from unknot import Actor

_ids = map(str, count())


async def on_pydantic_ai(tools, script):
    async def model(messages, info):
        results = [
            part.model_response()
            if isinstance(part, RetryPromptPart)
            else part.model_response_str()
            for message in messages
            for part in message.parts
            if isinstance(part, RetryPromptPart | ToolReturnPart)
        ]
        step = script(results)
        if isinstance(step, str):
            return ModelResponse([TextPart(step)])
        return ModelResponse([ToolCallPart(name, arguments) for name, arguments in step])

    return (await Agent(FunctionModel(model), tools=tools).run("go")).output


async def on_langgraph(tools, script):
    async def model(state):
        step = script([each.text for each in state["messages"] if isinstance(each, ToolMessage)])
        if isinstance(step, str):
            return {"messages": [AIMessage(step)]}
        calls = [{"name": name, "args": arguments, "id": next(_ids)} for name, arguments in step]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    graph = StateGraph(MessagesState).add_node("model", model).add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    state = await graph.compile().ainvoke({"messages": [("user", "go")]})
    return state["messages"][-1].content


def calling(*calls):
    """A script that makes these calls at once, and answers with their results."""
    return lambda results: " | ".join(results) if results else list(calls)


async def eventually(condition):
    """Unlike `until`, it lets time pass, which threads and the libraries need."""
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


class Runner(Actor):
    """Runs what a test gives it as a turn."""

    def __init__(self, work=None):
        self._work = work

    async def work(self):
        return await self._work()

    async def advise(self, topic: str = "it") -> str:
        return f"{self.address} on {topic}"


class Gate(Actor):
    """Holds each call until it is opened."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.log = []

    async def enter(self) -> str:
        self.log.append("entered")
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise
        return "through"
