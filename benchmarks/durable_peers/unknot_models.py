"""unknot with its default settings, on states that hold pydantic's and pydantic-ai's values."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache

from pydantic import BaseModel
from pydantic_ai.messages import ModelMessage

from benchmarks.harness import check
from benchmarks.sample_values import messages
from unknot import DurableActor, Federation, Log, stop

NAME = "unknot"


class Customer(BaseModel):
    name: str = "Ann"
    city: str = "Lisbon"
    visits: int = 0


@dataclass
class Cart:
    customer: Customer = field(default_factory=Customer)
    items: list[str] = field(default_factory=list)


class Shopper(DurableActor[Cart]):
    async def add(self) -> int:
        cart = self.state
        cart.customer.visits += 1
        cart.items = [*cart.items[-9:], f"item {cart.customer.visits}"]
        return cart.customer.visits


@dataclass
class Chat:
    history: Log[ModelMessage] = field(default_factory=Log)


class Conversation(DurableActor[Chat]):
    async def say(self, count: int, reads: bool) -> int:
        history = self.state.history
        if reads:
            check("the messages read", len(await history.read()), len(history))
        history.extend(messages(len(history), count))
        return len(history)


@asynccontextmanager
async def hosted(cls, store):
    async with Federation(store=store) as federation:
        home = await federation.domain(cls.__name__.lower())
        await home.host(cls, "key")
        yield cache(lambda key: home.ref(cls, f"{home.name}/key/{key}"))


@asynccontextmanager
async def carts(store):
    async with hosted(Shopper, store) as ref:
        yield lambda key: ref(key).add()


@asynccontextmanager
async def chats(store):
    """Its `say` can also passivate the actor first, so that the turn must wake it."""

    async def say(key, count, reads, wakes=False):
        if wakes:
            await stop(ref(key))
        return await ref(key).say(count, reads)

    async with hosted(Conversation, store) as ref:
        yield say
