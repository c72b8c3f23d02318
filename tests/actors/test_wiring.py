"""How many of a live domain's objects refer to each other in one circle.

Imports cannot show this, since a Protocol or a callback hides a reference from them. Run this file
to print the circle.
"""

import asyncio
import gc
from collections import deque
from functools import partial
from types import BuiltinMethodType, MethodType

import pytest

from unknot import Actor, Federation

PASSED_THROUGH = (dict, list, tuple, set, frozenset, deque, MethodType, BuiltinMethodType, partial)
SHARED = {"Federation", "FederationRuntime", "InProcessTransport", "Scheduler"}
"""These belong to no one domain, so the search ends at them."""


class Echo(Actor):
    async def echo(self, text: str) -> str:
        return text


def is_ours(thing):
    return any(cls.__module__.startswith("unknot.") for cls in type(thing).__mro__)


def held_by(part, ends):
    """Our objects that `part` holds, directly or through containers, methods and partials."""
    seen, stack = set(), gc.get_referents(part)
    while stack:
        if id(thing := stack.pop()) in seen or type(thing).__name__ in ends:
            continue
        seen.add(id(thing))
        if is_ours(thing):
            yield thing
        elif isinstance(thing, PASSED_THROUGH):
            stack += gc.get_referents(thing)


def reached_from(start, ends=SHARED):
    found, stack = {id(start): start}, [start]
    while stack:
        for thing in held_by(stack.pop(), ends):
            if id(thing) not in found:
                found[id(thing)] = thing
                stack.append(thing)
    return found


def largest_circle(domain):
    """The classes in the largest strongly connected component, and the number of all objects."""
    parts = reached_from(domain)
    reach = {key: reached_from(part) for key, part in parts.items()}
    circles = ([other for other in reach[key] if key in reach[other]] for key in parts)
    return sorted(type(parts[key]).__name__ for key in max(circles, key=len)), len(parts)


@pytest.fixture
async def domain():
    async with Federation() as federation:
        yield await federation.domain("alpha")


async def test_the_circle_through_the_link_is_bounded(domain):
    circle, _ = largest_circle(domain)
    assert {"Listener", "Port"} <= set(circle)
    assert len(circle) <= 30, circle


async def test_without_the_port_no_part_leads_back_to_one_that_holds_it(domain):
    runtime, ends = domain.__unknot__, {*SHARED, "Port"}
    parts = [each for each in vars(runtime).values() if is_ours(each)]
    assert runtime.router in parts
    for part in parts:
        for other in parts:
            assert other is part or not (
                id(other) in reached_from(part, ends) and id(part) in reached_from(other, ends)
            ), (part, other)


async def test_the_home_leads_to_no_part(domain):
    await (await domain.spawn(Echo, "echo")).echo("hello")
    reached = {type(each).__name__ for each in reached_from(domain.__unknot__.home).values()}
    assert "Deadlines" in reached
    assert not reached & set(largest_circle(domain)[0]) - {"Timer"}


async def main():
    async with Federation() as federation:
        domain = await federation.domain("alpha")
        for label in ("with no actor", "with one actor"):
            circle, total = largest_circle(domain)
            print(f"{label}: {len(circle)} of {total}: {', '.join(circle)}")
            await domain.spawn(Echo, label.replace(" ", "-"))


if __name__ == "__main__":
    asyncio.run(main())
