"""What a suspended task is in the middle of: its coroutines, and their open `async with` blocks.

Python has no way to ask for these, so they are sought in what the garbage collector says that each
coroutine refers to. That differs between versions, so `are_readable` tries it on a known case.
"""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import AsyncExitStack, nullcontext
from functools import cache
from itertools import pairwise
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    coroutine,
)
from typing import Any

UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
"""What reading another's insides raises when they are not as expected."""

_MAX_DEPTH = 1000
_SUSPENDED = (CoroutineType, GeneratorType, AsyncGeneratorType, asyncio.Task)
_GENERATOR_STEPS = ("async_generator_asend", "async_generator_athrow")


def suspended_in(
    awaited: object, *, to_the_end: bool = False
) -> Iterator[tuple[object, FrameType]]:
    """The coroutines and generators that a task is suspended in, from the outermost inwards.

    With `to_the_end`, it raises `LookupError` at an awaitable that may hide more of them.
    """
    for _ in range(_MAX_DEPTH):
        current, frame = awaited, None
        match current:
            case None:
                return
            case asyncio.Task():
                awaited = current.get_coro()
            case CoroutineType():
                frame, awaited = current.cr_frame, current.cr_await
            case GeneratorType():
                frame, awaited = current.gi_frame, current.gi_yieldfrom
            case AsyncGeneratorType():
                frame, awaited = current.ag_frame, current.ag_await
            case _:
                # What awaits a task or a generator's next item has no attribute that leads to it.
                awaited = next(filter(_is_suspended, gc.get_referents(current)), None)
                if awaited is None and type(current).__name__ != "FutureIter":
                    break
        if frame is not None:
            yield current, frame
    if to_the_end:
        raise LookupError("the rest of the stack is hidden")


def _is_suspended(thing: object) -> bool:
    return isinstance(thing, _SUSPENDED) or type(thing).__name__ in _GENERATOR_STEPS


def open_blocks(suspended: object) -> list[Any]:
    """The context managers that a coroutine is inside, which need be in no variable.

    Among them are those that an exit stack or an `asynccontextmanager` has entered for it.
    """
    blocks = _exits_among(gc.get_referents(suspended))
    for block in blocks:  # it grows as the loop goes
        if len(blocks) > _MAX_DEPTH:
            break
        if issubclass(type(block), AsyncExitStack):
            parts = gc.get_referents(*gc.get_referents(*vars(block).values()))
            blocks += _exits_among(parts)
        elif type(block).__module__ == "contextlib":
            generators = (each for each in vars(block).values() if type(each) is AsyncGeneratorType)
            blocks += _exits_among(gc.get_referents(*generators))
    return blocks


def _exits_among(held: list[Any]) -> list[Any]:
    """An open block keeps its bound `__aexit__` or, from 3.14, the function and then the object."""
    return [
        each.__self__ if type(each) is MethodType else following
        for each, following in pairwise([*held, None])
        if type(each) in (MethodType, FunctionType) and getattr(each, "__name__", "") == "__aexit__"
    ]


@cache
def are_readable() -> bool:
    """Whether this interpreter shows a coroutine's variables and open blocks as expected."""

    @coroutine
    def pause() -> Any:
        yield

    async def sample(variable: object) -> None:
        async with nullcontext(), AsyncExitStack() as stack:
            await stack.enter_async_context(nullcontext())
            await pause()

    suspended = sample(variable := object())
    suspended.send(None)
    try:
        kinds = [type(block) for block in open_blocks(suspended)]
        is_held = any(each is variable for each in gc.get_referents(suspended))
        return is_held and kinds.count(nullcontext) == 2
    except UNREADABLE:
        return False
    finally:
        suspended.close()
