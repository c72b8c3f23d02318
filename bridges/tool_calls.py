"""An actor's handlers as the plain async functions that agent libraries take as tools."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import AbstractContextManager, aclosing
from contextvars import copy_context
from functools import partial
from typing import Any, Final
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from unknot.actors.api.support import (
    Accept,
    Call,
    Handler,
    Ref,
    UntypedRef,
    changed_options,
    current_turn,
    delegate,
    handlers_behind,
    log,
    require_ref,
)
from unknot.bridges.advice import advice
from unknot.bridges.tool_signatures import description, handler_arguments, tool_signature
from unknot.bridges.tool_values import as_json_data
from unknot.core.checks import require_type
from unknot.core.errors import (
    DeadlineExceeded,
    HopLimitExceeded,
    InvalidCall,
    RemoteError,
    UnknotError,
)
from unknot.core.terms import SLA

Tool = Callable[..., Coroutine[Any, Any, Any]]

MAX_STREAM_ITEMS: Final = 10_000
MAX_HOP_WARNINGS: Final = 3
_SIBLINGS_SECONDS: Final = 0.02

_hop_warnings: WeakKeyDictionary[Call, int] = WeakKeyDictionary()
"""How many times each turn's model has been told of the hop limit."""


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
    check_prefix(prefix)
    if accept is not None and sla is None:
        raise TypeError("accept takes the counters to an SLA: give sla= too")
    return [_tool(target, handler, prefix, sla, accept) for handler in _chosen(target, only)]


def _chosen(ref: Ref, only: Iterable[str] | None) -> list[Handler]:
    if isinstance(ref, UntypedRef):
        raise TypeError(
            f"the ref to {ref.address} came with no class, so its handlers are unknown: "
            "annotate the parameter that it came in, or use self.ref(cls, ref.address)"
        )
    handlers = handlers_behind(ref).all()
    if only is None and not handlers:
        raise ValueError(f"{ref!r} has no handlers: give it a public `async def` method")
    missing = partial(handlers_behind(ref).explain_missing, ref.address)
    return [handlers[name] for name in chosen_names(only, handlers, missing)]


def check_prefix(prefix: str) -> None:
    require_type("prefix", prefix, str)
    if not f"{prefix}name".isidentifier():
        raise ValueError(f"prefix must begin a Python name, as 'beta_' does, not {prefix!r}")


def chosen_names(
    only: Iterable[str] | None, known: Collection[str], explain_missing: Callable[[str], str]
) -> list[str]:
    names = list(known if only is None else only)
    if isinstance(only, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"only takes a list of handlers' names, not {only!r}")
    for name in names:
        if name not in known:
            raise ValueError(explain_missing(name))
    return list(dict.fromkeys(names))


def _tool(ref: Ref, handler: Handler, prefix: str, sla: SLA | None, accept: Accept | None) -> Tool:
    label = f"{ref.address}.{handler.name}"
    signature = tool_signature(handler)
    method = getattr(ref, handler.name)
    if sla is not None:
        require_type("sla", sla, SLA)
        sla = sla if handler.streams else replace(sla, first_item=None)
        delegate(method, sla, accept=accept)  # refuses bad terms now, and not in an agent's run

    async def tool(*args: Any, **kwargs: Any) -> Any:
        call = method if sla is None else delegate(method, sla, accept=accept and _apart(accept))

        async def send() -> Any:
            bound = handler_arguments(handler, signature, label, args, kwargs)
            result = call(*bound.args, **bound.kwargs)
            return as_json_data(
                await (_collect(result, label) if handler.streams else result), label
            )

        return await call_for_model(label, send)

    tool.__name__ = tool.__qualname__ = prefix + handler.name
    tool.__doc__ = description(handler, ref.address)
    tool.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    tool.__annotations__["return"] = signature.return_annotation
    vars(tool).update(__signature__=signature, __unknot_ref__=ref)
    return tool


async def call_for_model(
    label: str, send: Callable[[], Awaitable[Any]], *, foreign: bool = False
) -> Any:
    """Make a tool's call as a certain wait. An error that is for the model comes back as text."""
    turn = current_turn()
    warnings = 0 if turn is None else _hop_warnings.get(turn, 0)
    try:
        with certain_waits():
            return await send()
    except UnknotError as error:
        # One of our handlers' own exceptions is a bug to raise. A foreign failure is just news.
        is_own_bug = isinstance(error, RemoteError) and not foreign
        if is_own_bug or not _is_for_the_model(error, turn, warnings):
            raise
        if turn is not None and isinstance(error, HopLimitExceeded):
            await _count_hop_warning(turn, warnings)
        log.info("the tool for %s gives its model an error: %r", label, error)
        return advice(error)


def _apart(accept: Accept) -> Accept:
    """`accept`, in the context as it is now, so that a call which it starts is not certain too."""
    context = copy_context()
    return lambda counter: context.run(accept, counter)


def _is_for_the_model(error: UnknotError, turn: Call | None, hop_warnings: int) -> bool:
    if turn is None:
        return True
    if isinstance(error, DeadlineExceeded):
        deadline = turn.chain.deadline
        return not turn.expired and (deadline is None or turn.home.time() < deadline)
    if isinstance(error, HopLimitExceeded):
        # Only the chain's two ends are told. If each agent between them could try again, the
        # number of calls would grow exponentially with the limit.
        return hop_warnings < MAX_HOP_WARNINGS and (not error.started or turn.hops == 1)
    return True


async def _count_hop_warning(turn: Call, before: int) -> None:
    """The pause lets parallel calls start before the count rises, so that they count as one."""
    await asyncio.sleep(_SIBLINGS_SECONDS)
    _hop_warnings[turn] = max(_hop_warnings.get(turn, 0), before + 1)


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


def certain_waits() -> AbstractContextManager[None]:
    """Vouch that the turn waits for this task's calls, by means that the wait graph cannot read."""
    return changed_options(joined=True)
