"""The function that `once`, `retrying` and `delegate` each return.

A wrapper takes its argument apart into a `Method`, changes its own fields, and makes a function of
that. So the order in which they are nested makes no difference.
"""

from collections.abc import AsyncIterator, Callable
from functools import partial, wraps
from typing import Any

from msgspec.structs import replace

from unknot.actors.admission import attempts
from unknot.actors.admission.attempts import Course, OneActor
from unknot.actors.admission.groups import Failover
from unknot.actors.admission.negotiation import Negotiation
from unknot.actors.border.receipts import fingerprint_of
from unknot.actors.kernel.chain import changed_options
from unknot.actors.refs import GroupRef, Method
from unknot.core.keys import CallKey, KeyKind, check_key_text


def with_key(method: Method, kind: KeyKind, text: str) -> Method:
    """A call has one key. If `once` and `delegate` both give it, the stricter `once` holds."""
    check_key_text("key", text)
    if method.key is not None and method.key.text != text:
        raise ValueError(
            f"a call of {method.label} has one key, and was given both {method.key.text!r} and "
            f"{text!r}: leave one out"
        )
    if method.key is not None and method.key.kind == "once":
        return method
    return replace(method, key=CallKey(kind, text))


def function_of(method: Method) -> Callable[..., Any]:
    ref, handler, terms, key = method.ref, method.handler, method.terms, method.key
    if key is not None and method.retry is not None:
        key = replace(key, retries_deadlocks=True)

    def course() -> Course:
        assert terms is not None
        first: Course = OneActor(ref, terms)
        if isinstance(ref, GroupRef):
            first = Failover(ref, handler.name, terms, key)
        return first if method.accept is None else Negotiation(first, terms, method.accept)

    def attempt(own: CallKey | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if terms is not None:
            return attempts.call(course(), handler, "ask", args, kwargs, own)
        stub = getattr(ref, handler.name)
        return stub(*args, **kwargs) if own is None else _keyed(own, partial(stub, *args, **kwargs))

    async def call(*args: Any, **kwargs: Any) -> Any:
        own = key
        if own is not None and own.kind == "once":
            own = replace(own, fingerprint=fingerprint_of(ref.address, handler, args, kwargs))
        if method.retry is None:
            return await attempt(own, args, kwargs)
        return await method.retry(partial(attempt, own, args, kwargs))

    def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return attempts.stream(course(), handler, args, kwargs)

    function = wraps(handler.function, updated=())(stream if handler.streams else call)
    function.__name__ = handler.name
    vars(function).update(
        __signature__=handler.signature,
        __unknot_ref__=ref,
        __unknot_method__=(id(function), method),
    )
    return function


async def _keyed(key: CallKey, send: Callable[[], Any]) -> Any:
    with changed_options(call_key=key):
        return await send()
