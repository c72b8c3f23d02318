"""The same small actor in each framework. Every module here lists its `CONTENDERS`."""

import asyncio
import pkgutil
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from typing import Any

from msgspec import Struct

from benchmarks.harness import Skipped

NAIVE, UNKNOT, BETWEEN_DOMAINS = "naive actor", "unknot", "unknot, between domains"
ARRIVED = "arrived"
ASKER = "asker"  # how the names of the actors that are given `ask_often` begin
THINK_SECONDS = 0.01  # long enough for crossing calls to occupy both actors

Spawn = Callable[[str], Awaitable[Any]]


class Route(Struct, frozen=True):
    """The actors still to be called, each by the one before.

    If `beside` names an actor, the first of these calls is gathered with a call to that actor. With
    `in_task` it is made from a task of its own, as when `gather` is given a helper coroutine.
    """

    names: tuple[str, ...] = ()
    beside: str = ""
    in_task: bool = False


class Contender(Struct, frozen=True):
    """`system()` gives the function that spawns a named actor; the others take that actor's ref.

    `add` and `add_slowly` (which suspends once) reply with the new total. `tell` sends so many
    one-way additions of 1. `relay` calls along a route, and replies as `follow` does. `ask_often`
    has the actor add 1 to a named actor so many times, and replies with the totals that it got.
    """

    name: str
    system: Callable[[], AbstractAsyncContextManager[Spawn]]
    add: Callable[[Any, int], Awaitable[int]]
    add_slowly: Callable[[Any, int], Awaitable[int]]
    tell: Callable[[Any, int], Awaitable[None]]
    relay: Callable[[Any, Route], Awaitable[str]]
    ask_often: Callable[[Any, str, int], Awaitable[list[int]]]
    threaded: bool = False


async def follow(route: Route, call: Callable[[str, Route], Awaitable[str]]) -> str:
    """A relay's turn. It gives `ARRIVED`, or the name of the error that a call on the way met."""
    if not route.names:
        return ARRIVED
    await asyncio.sleep(THINK_SECONDS)
    name, rest = route.names[0], Route(route.names[1:])

    async def helper() -> str:
        return await call(name, rest)

    try:
        onward = helper() if route.in_task else call(name, rest)
        if route.beside:
            return (await asyncio.gather(onward, call(route.beside, Route())))[0]
        return await onward
    except Exception as error:
        return type(error).__name__


def load(module: str) -> list[Contender]:
    return import_module(f"{__name__}.{module}").CONTENDERS


def installed() -> tuple[dict[str, list[Contender]], list[Skipped]]:
    """The contenders of each module, unknot and the naive actor first, and the missing peers."""
    found, skipped = {name: load(name) for name in ("unknot", "naive")}, []
    for module in pkgutil.iter_modules(__path__):
        try:
            found[module.name] = load(module.name)
        except ModuleNotFoundError as error:
            skipped.append(Skipped(module.name.replace("_", "-"), f"{error.name} is not installed"))
    return found, skipped
