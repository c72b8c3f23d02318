"""Calls from a sync tool, which an agent library runs in a worker thread."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from unknot.actors.api.refs import loop_of, ref_behind, require_running
from unknot.actors.api.turns import certain_waits, current_turn
from unknot.bridges.anyio_threads import raise_if_given_up

P = ParamSpec("P")
R = TypeVar("R")

_POLL_SECONDS = 0.05


def from_thread(method: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a ref's method, or a function from `tools`, and block this thread until it answers.

        price = from_thread(prices.cents, item)

    The thread's context variables say which turn it works for. The call is a certain wait of that
    turn, and part of its chain.

    Args:
        method: A ref's method, not yet called, or a function from `tools`.
        args, kwargs: Its arguments.

    Raises:
        asyncio.CancelledError: The turn was cancelled. In one of anyio's worker threads, it is
            also raised when the task that started the thread is cancelled.
        RuntimeError: This is the event loop's own thread.
        Exception: Whatever the call raises.
    """
    ref = getattr(method, "__unknot_ref__", None) or ref_behind(method, "from_thread")
    loop, turn = loop_of(ref), current_turn()
    if _running_loop() is loop:
        raise RuntimeError(
            "from_thread was called on the event loop's own thread, which it would block for "
            f"good: in async code, use `await {method.__name__}(...)`"
        )

    def is_cancelled() -> bool:
        return turn is not None and turn.is_cancelled()

    async def call() -> R:
        if is_cancelled():
            raise asyncio.CancelledError
        with certain_waits():
            return await method(*args, **kwargs)

    require_running(ref)
    raise_if_given_up()
    reply = asyncio.run_coroutine_threadsafe(call(), loop)
    try:
        # A cancelled turn cancels its calls only once it has unwound, and a library may hold up
        # the unwinding until this thread returns. So the thread has to look for itself.
        while not (reply.done() or is_cancelled() or loop.is_closed()):
            raise_if_given_up()
            concurrent.futures.wait([reply], _POLL_SECONDS)
    finally:
        reply.cancel()
    if reply.cancelled():
        raise asyncio.CancelledError  # not the future's own, which `except Exception` would swallow
    return reply.result()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
