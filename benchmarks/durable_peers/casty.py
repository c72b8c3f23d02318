"""casty with `durable="write"` on its own SQL store, as it comes."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

from casty import ActorSystem, Askable, Context, actor
from casty.stores import SQL

NAME = "casty"


@dataclass(frozen=True)
class Add(Askable[int]):
    pass


@actor(initial=0, durable="write")
async def durable_counter(ctx: Context[int, Add]) -> None:
    async for message in ctx.inbox:
        await ctx.state.set(total := ctx.state.value + 1)
        message.reply_to.tell(total)


@asynccontextmanager
async def counters(path):
    """`path` may also be a database's URL."""
    url = path if "://" in str(path) else f"sqlite://{path}?mode=rwc"
    async with SQL(url) as store, ActorSystem(store=store) as node:
        ref = cache(lambda key: node.ref(durable_counter, key))
        yield lambda key: ref(key).ask(Add())
