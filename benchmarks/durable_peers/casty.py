"""casty with `durable="write"` on its own SQL store, as it comes."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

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


@dataclass(frozen=True)
class Customer:
    name: str = "Ann"
    city: str = "Lisbon"
    visits: int = 0


@dataclass(frozen=True)
class Cart:
    customer: Customer = Customer()
    items: tuple[str, ...] = ()


@actor(initial=Cart(), durable="write")
async def shopper(ctx: Context[Cart, Add]) -> None:
    async for message in ctx.inbox:
        cart = ctx.state.value
        customer = replace(cart.customer, visits=cart.customer.visits + 1)
        await ctx.state.set(Cart(customer, (*cart.items[-9:], f"item {customer.visits}")))
        message.reply_to.tell(customer.visits)


@asynccontextmanager
async def adders(behaviour, path):
    """`path` may also be a database's URL."""
    url = path if "://" in str(path) else f"sqlite://{path}?mode=rwc"
    async with SQL(url) as store, ActorSystem(store=store) as node:
        ref = cache(lambda key: node.ref(behaviour, key))
        yield lambda key: ref(key).ask(Add())


counters, carts = partial(adders, durable_counter), partial(adders, shopper)
