"""An actor's handlers as the plain async functions that agent libraries take as tools."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import aclosing
from contextvars import copy_context
from functools import partial
from inspect import Signature
from typing import Any, Final

from msgspec.structs import replace

from unknot import delegate
from unknot.actors.api.admission import Accept
from unknot.actors.api.refs import Handler, Ref, handlers_behind, require_ref
from unknot.actors.api.turns import Turn, certain_waits, current_turn
from unknot.bridges.advice import advice
from unknot.bridges.json_values import as_tool_result
from unknot.bridges.signatures import (
    description,
    handler_arguments,
    handlers_of,
    tool_signature,
    wrong_arguments,
)
from unknot.core.checks import require_type
from unknot.core.errors import (
    DeadlineExceeded,
    HopLimitExceeded,
    InvalidCall,
    RemoteError,
    UnknotError,
)
from unknot.core.log import log
from unknot.core.terms import SLA

Tool = Callable[..., Coroutine[Any, Any, Any]]

MAX_STREAM_ITEMS: Final = 10_000
MAX_HOP_WARNINGS: Final = 3
_SIBLINGS_SECONDS: Final = 0.02

_HOP_WARNINGS: Final = "hop warnings"
"""The turn's count of the times that its model has been told of the hop limit."""


def tools(
    ref: object,
    *,
    only: Iterable[str] | None = None,
    prefix: str = "",
    sla: SLA | None = None,
    accept: Accept | None = None,
) -> list[Tool]:
    """An actor's handlers as plain async functions, which pydantic-ai and LangGraph take as tools.

        agent = pydantic_ai.Agent(model, tools=tools(reviewer))

    A tool's call is a certain wait of the turn in which it runs. An error that a model can work
    around, such as a `DeadlockError`, comes back as text. The handler's own exceptions are raised.

    Args:
        ref: The actor. Its class may be a `Protocol`.
        only: The names of the handlers to offer. All by default.
        prefix: Goes before each function's name, for when two actors share a handler's name.
        sla: Makes each call a delegation on these terms. `first_item` binds only the streams.
        accept: Takes counter-proposals to `sla`, as it does for `delegate`.

    Raises:
        TypeError: `ref` is no typed ref, or a handler needs what no model can give, such as a ref.
        ValueError: `only` names no handler, or `prefix` begins no Python name.
    """
    target = require_ref(ref, "tools")
    if accept is not None and sla is None:
        raise TypeError("accept takes the counters to an SLA: give sla= too")
    handlers = handlers_of(target)
    if only is None and not handlers:
        raise ValueError(f"{target!r} has no handlers: give it a public `async def` method")
    missing = partial(handlers_behind(target).explain_missing, target.address)
    names = chosen_names(only, prefix, handlers, missing)
    return [_tool(target, handlers[name], prefix, sla, accept) for name in names]


def chosen_names(
    only: Iterable[str] | None,
    prefix: str,
    known: Collection[str],
    explain_missing: Callable[[str], str],
) -> list[str]:
    """The names of the tools to offer. Raises if the user's `only` or `prefix` is wrong."""
    require_type("prefix", prefix, str)
    if not f"{prefix}name".isidentifier():
        raise ValueError(f"prefix must begin a Python name, as 'beta_' does, not {prefix!r}")
    names = list(known if only is None else only)
    if isinstance(only, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"only takes a list of handlers' names, not {only!r}")
    for name in names:
        if name not in known:
            raise ValueError(explain_missing(name))
    return list(dict.fromkeys(names))


def _tool(ref: Ref, handler: Handler, prefix: str, sla: SLA | None, accept: Accept | None) -> Tool:
    label = f"{ref.address}.{handler.name}"
    method = getattr(ref, handler.name)
    if sla is not None:
        require_type("sla", sla, SLA)
        sla = sla if handler.streams else replace(sla, first_item=None)
        delegate(method, sla, accept=accept)  # refuses bad terms now, and not in an agent's run

    async def send(given: dict[str, Any]) -> Any:
        call = method if sla is None else delegate(method, sla, accept=accept and _apart(accept))
        bound = handler_arguments(handler, label, given)
        with certain_waits():
            result = call(*bound.args, **bound.kwargs)
            reply = await (_collect(result, label) if handler.streams else result)
        return as_tool_result(reply, label)

    about = description(handler, ref.address)
    tool = as_tool(prefix + handler.name, about, tool_signature(handler), label, send)
    vars(tool).update(__unknot_ref__=ref)
    return tool


def as_tool(
    name: str,
    about: str,
    signature: Signature,
    label: str,
    send: Callable[[dict[str, Any]], Awaitable[Any]],
    *,
    foreign: bool = False,
) -> Tool:
    """A function that gives its arguments to `send`, and returns a model's errors as text."""

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise wrong_arguments(label, str(error)[:200], signature.parameters) from None

    async def tool(*args: Any, **kwargs: Any) -> Any:
        turn = current_turn()
        warnings = 0 if turn is None else turn.counts[_HOP_WARNINGS]
        try:
            return await send(bind(args, kwargs))
        except UnknotError as error:
            # One of our handlers' own exceptions is a bug to raise. A foreign failure is just news.
            is_own_bug = isinstance(error, RemoteError) and not foreign
            if is_own_bug or not _is_for_the_model(error, turn, warnings):
                raise
            if turn is not None and isinstance(error, HopLimitExceeded):
                await _count_hop_warning(turn, warnings)
            log.info("the tool for %s gives its model an error: %r", label, error)
            return advice(error)

    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = about
    tool.__annotations__ = {key: each.annotation for key, each in signature.parameters.items()}
    if signature.return_annotation is not Signature.empty:
        tool.__annotations__["return"] = signature.return_annotation
    vars(tool).update(__signature__=signature)
    return tool


def _apart(accept: Accept) -> Accept:
    """`accept`, in the context as it is now, so that a call which it starts is not certain too."""
    context = copy_context()
    return lambda counter: context.run(accept, counter)


def _is_for_the_model(error: UnknotError, turn: Turn | None, hop_warnings: int) -> bool:
    if turn is None:
        return True
    if isinstance(error, DeadlineExceeded):
        return turn.has_time_left()
    if isinstance(error, HopLimitExceeded):
        # Only the chain's two ends are told. If each agent between them could try again, the
        # number of calls would grow exponentially with the limit.
        return hop_warnings < MAX_HOP_WARNINGS and (not error.started or turn.hops == 1)
    return True


async def _count_hop_warning(turn: Turn, before: int) -> None:
    """Count a warning, after a pause in which parallel calls start, so that they count as one."""
    await asyncio.sleep(_SIBLINGS_SECONDS)
    turn.counts[_HOP_WARNINGS] = max(turn.counts[_HOP_WARNINGS], before + 1)


async def _collect(stream: AsyncGenerator[Any], label: str) -> list[Any]:
    items: list[Any] = []
    async with aclosing(stream) as source:
        async for item in source:
            if len(items) == MAX_STREAM_ITEMS:
                raise InvalidCall(
                    f"{label} streamed over {MAX_STREAM_ITEMS:,} items, which is more than a "
                    "tool's result may hold: ask for less",
                    started=True,
                )
            items.append(item)
    return items
