"""A DBOS workflow of async steps, as they come."""

from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID

from benchmarks.run_peers import PAGE

NAME = "DBOS"


@DBOS.step()
async def fetch(number: int) -> str:
    return PAGE


@DBOS.workflow()
async def work(steps: int) -> int:
    return sum([len(await fetch(number)) for number in range(steps)])


async def run(key, steps):
    with SetWorkflowID(key):
        return await work(steps)


@asynccontextmanager
async def runs(store):
    url = store if "://" in store else f"sqlite:///{store}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield run
    finally:
        DBOS.destroy()
