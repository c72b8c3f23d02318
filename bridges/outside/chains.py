"""`calling_out` and `called_back`, which carry a chain through a party outside the federation."""

import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, Final

from unknot.actors.api.outside import joining, waiting_outside
from unknot.bridges.outside.baggage import Baggage, read_baggage
from unknot.core.checks import require_positive, require_type
from unknot.core.recovery import MAX_SECONDS

_MAX_NAME: Final = 200


def calling_out(party: str, *, grace: float = 1.0) -> AbstractAsyncContextManager[dict[str, str]]:
    """Mark a wait on a party outside the federation, and give the HTTP headers to send to it.

    The headers hold a token. A call that brings it back, through a bridge or `called_back`, joins
    this chain: it has the chain's deadline, hop count, budget, priority and reentrancy. If the
    block fails or is cancelled, so is that call. The token dies with the block.

    The trip counts as one hop. Outside any actor there is no chain to join, so the headers hold
    only the limits from `call_options` and what `called_back` was given.

    Args:
        party: What errors, events and the dashboard call the other side.
        grace: How many seconds a knot through this wait stands before its call-back is failed with
            `DeadlockError`. The party is only presumed to wait for its call-back, so give one that
            does not wait the time to answer.

    Raises:
        HopLimitExceeded: On entry, if the chain has no hop left.
        DeadlineExceeded: If the chain's time runs out. The block is cancelled first.
        TypeError, ValueError: `party` is no short, printable text, or `grace` is negative.

    Example:
        async with calling_out("supplier") as headers:
            response = await http.post(url, json=order, headers=headers)
    """
    check_party(party, grace)
    return _calling_out(party, min(grace, MAX_SECONDS))


def called_back(
    headers: Mapping[Any, Any] | Iterable[tuple[Any, Any]],
) -> AbstractContextManager[None]:
    """In an endpoint of your own, let the calls made in the block join the chain that called out.

    With no token, or with one that is unknown or dead, each call begins a new chain. Either way
    the sender's hints can only shorten its time and hops, and other apps' tokens are passed on.
    The token gives no rights: a call is made as the domain of its ref, and is held to `allow`.

    Args:
        headers: The request's headers, as a mapping or as pairs, of `str` or `bytes`. A2A metadata
            and MCP's `_meta` will do too.

    Raises:
        TypeError: `headers` is neither.

    Example:
        async def endpoint(request):
            with called_back(request.headers):
                return JSONResponse(await buyer.budget())
    """
    pairs = headers.items() if hasattr(headers, "items") else headers
    try:
        baggage = read_baggage(pairs)
    except (TypeError, ValueError):
        raise TypeError(
            f"called_back takes a request's headers, not a {type(headers).__name__}"
        ) from None
    return joining(baggage.tokens, baggage.timeout, baggage.hops)


def check_party(party: str, grace: float) -> None:
    require_type("the party's name", party, str)
    if not 0 < len(party) <= _MAX_NAME or not party.isprintable():
        raise ValueError(f"a party's name is 1 to {_MAX_NAME} printable characters")
    require_positive("grace", grace, or_zero=True)


@asynccontextmanager
async def _calling_out(party: str, grace: float) -> AsyncIterator[dict[str, str]]:
    async with waiting_outside(party, grace) as (tokens, timeout, hops):
        baggage = Baggage(tokens, timeout, hops)
        with _in_opentelemetry(baggage):
            yield baggage.headers()


@contextmanager
def _in_opentelemetry(ours: Baggage) -> Iterator[None]:
    """Make OpenTelemetry's baggage the same as ours for the block.

    An instrumented client, such as the MCP SDK's, writes it over ours.
    """
    if "opentelemetry.baggage" not in sys.modules:
        yield
        return
    from opentelemetry import baggage, context

    replaced = baggage.clear()
    for key, value in ours.members().items():
        replaced = baggage.set_baggage(key, value, replaced)
    outer = context.attach(replaced)
    try:
        yield
    finally:
        context.detach(outer)
