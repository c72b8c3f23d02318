"""A LangGraph graph of one node, on its own checkpointers, with `durability="sync"`."""

import operator
from contextlib import asynccontextmanager
from itertools import chain
from typing import Annotated

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage
from typing_extensions import TypedDict

from benchmarks.harness import check
from benchmarks.sample_values import messages

NAME = "LangGraph"
CLASSES = [ai.ModelRequest, ai.ModelResponse, ai.UserPromptPart, ai.TextPart, RequestUsage]
CLASSES += [ai.ToolCallPart, ai.ToolReturnPart]


class Whole(TypedDict):
    count: int
    history: Annotated[list, operator.add]


class Deltas(TypedDict):
    count: int
    history: Annotated[list, DeltaChannel(lambda old, writes: [*old, *chain(*writes)])]


@asynccontextmanager
async def chats(store, state=Whole):
    """A node is always given the whole history, so `reads` changes nothing."""

    async def answer(values):
        return {"history": messages(len(values["history"]), values["count"])}

    async def say(key, count, reads):
        thread = {"configurable": {"thread_id": f"{state.__name__} {key}"}}
        history = (await graph.ainvoke({"count": count}, thread, durability="sync"))["history"]
        check("the class of a stored part", type(history[0].parts[0]), ai.UserPromptPart)
        return len(history)

    saver_class = AsyncPostgresSaver if "://" in str(store) else AsyncSqliteSaver
    async with saver_class.from_conn_string(str(store)) as saver:
        saver.serde = JsonPlusSerializer(allowed_msgpack_modules=CLASSES)
        await saver.setup()
        builder = StateGraph(state).add_node(answer).add_edge(START, "answer")
        graph = builder.compile(checkpointer=saver)
        yield say
