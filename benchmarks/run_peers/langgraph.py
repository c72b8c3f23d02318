"""A LangGraph node that loops, on its own checkpointers, with `durability="sync"`.

The state holds only the latest result, so a checkpoint does not grow with the run.
"""

from contextlib import asynccontextmanager

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from typing_extensions import TypedDict

from benchmarks.run_peers import PAGE

NAME = "LangGraph"


class Work(TypedDict):
    left: int
    length: int
    page: str


async def fetch(work):
    return {"left": work["left"] - 1, "length": work["length"] + len(PAGE), "page": PAGE}


async def what_next(work):
    return "fetch" if work["left"] else END


@asynccontextmanager
async def runs(store):
    async def run(key, steps):
        config = {"configurable": {"thread_id": key}, "recursion_limit": steps + 1}
        work = await graph.ainvoke({"left": steps, "length": 0}, config, durability="sync")
        return work["length"]

    saver_class = AsyncPostgresSaver if "://" in store else AsyncSqliteSaver
    async with saver_class.from_conn_string(store) as saver:
        await saver.setup()
        builder = StateGraph(Work).add_node(fetch).add_edge(START, "fetch")
        graph = builder.add_conditional_edges("fetch", what_next).compile(checkpointer=saver)
        yield run
