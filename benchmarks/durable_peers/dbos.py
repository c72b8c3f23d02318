"""DBOS's durable objects on SQLite, as they come. They also journal each step."""

from contextlib import asynccontextmanager

from dbos import DBOS, DurableObject

NAME = "DBOS"


@DBOS.durable_object("counter")
class Counter(DurableObject):
    @DBOS.workflow()
    async def add(self) -> int:
        total = await self.state.get_async("total", 0) + 1
        await self.state.set_async("total", total)
        return total


@asynccontextmanager
async def counters(path):
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield lambda key: Counter.ref(key).add()
    finally:
        DBOS.destroy()
