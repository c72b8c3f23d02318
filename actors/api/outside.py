"""The blocks behind `calling_out` and `called_back`. They know nothing of HTTP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, NamedTuple

from unknot.actors.api.domain import domain_at
from unknot.actors.kernel.chain import (
    NO_HOP_LIMIT,
    TRAIL_LENGTH,
    Chain,
    Incoming,
    Options,
    changed_options,
    check_hops,
    current_options,
    extend_trail,
)
from unknot.actors.kernel.recorder import new_mark
from unknot.actors.kernel.reentry import record_pass, with_passes
from unknot.actors.kernel.wait import Activity, Home, current_activity, deadline_error
from unknot.actors.outside.waits import OutsideWait
from unknot.actors.waits.shields import is_shielded
from unknot.core.spans import Span
from unknot.transport.outside import MAX_TOKENS, OUTSIDE, Ending

_TIMER_SLACK = 0.002
"""uvloop rounds to a millisecond, and so may ring just before the time."""


class Outgoing(NamedTuple):
    """What goes to the party. `hops` counts this trip."""

    tokens: tuple[str, ...]
    timeout: float | None
    hops: int | None


def joining(
    tokens: tuple[str, ...], timeout: float | None, hops: int | None
) -> AbstractContextManager[None]:
    changes: dict[str, Any] = {}
    deadline = None
    if timeout is not None:
        try:
            deadline = asyncio.get_running_loop().time() + timeout
        except RuntimeError:  # a sync endpoint's thread has no loop, and so no clock of ours
            changes["timeout"] = timeout
    return changed_options(incoming=Incoming(tokens, deadline, hops), new_chain=False, **changes)


@asynccontextmanager
async def waiting_outside(party: str, grace: float) -> AsyncIterator[Outgoing]:
    loop, label = asyncio.get_running_loop(), f"{OUTSIDE}/{party}"
    owner, options = current_activity.get(), current_options.get() or Options()
    chain, hops, trail = _trip(owner, options, label, loop.time())
    timeout = None if chain.deadline is None else chain.deadline - loop.time()
    if timeout is not None and timeout <= 0:
        raise deadline_error(label, started=False)
    hops_left = None if chain.max_hops == NO_HOP_LIMIT else chain.max_hops - hops + 1
    async with (
        _timed(owner, options, chain, hops, label),
        _interruptible(chain.deadline, label) as interruption,
    ):
        if owner is None or (site := owner.site) is None:  # a call-back has no domain to ask
            yield Outgoing(chain.tokens, timeout, hops_left)
            return
        wait = OutsideWait(interruption, owner, site.router.home, party, grace, chain, hops, trail)
        wait.joined = options.joined
        if is_shielded(asyncio.current_task()):
            wait.mark_shielded()
        waits = domain_at(site).__unknot__.outside.waits
        waits.open(wait)
        record_pass(owner, chain, wait)
        ending: Ending = "returned"
        try:
            yield Outgoing((wait.token, *chain.tokens)[:MAX_TOKENS], timeout, hops_left)
        except BaseException:
            is_late = chain.deadline is not None and chain.deadline <= loop.time() + _TIMER_SLACK
            ending = "expired" if is_late else "failed"
            raise
        finally:
            waits.close(wait, ending)


@asynccontextmanager
async def _timed(
    owner: Activity | None, options: Options, chain: Chain, hops: int, label: str
) -> AsyncIterator[None]:
    if owner is None or (home := owner.home) is None or not home.recorder.is_on:
        yield
        return
    span = Span(
        chain=chain.name,
        mark=new_mark(),
        parent=options.step_key() or owner.marked(),
        kind="outside",
        name=label,
        node=home.node,
        hops=hops,
        sent=(now := home.time()),
        ended=now,
    )
    with home.recorder.timing(span, chain.born):
        yield


def _trip(
    owner: Activity | None, options: Options, label: str, now: float
) -> tuple[Chain, int, tuple[str, ...]]:
    """The chain, hop count and trail that a call from here would have. Raises if it is too long."""
    home: Home | None = None if owner is None else owner.home
    if owner is not None and owner.chain is not None and not options.new_chain:
        chain, hops, trail = with_passes(owner, owner.chain), owner.hops + 1, owner.trail
    else:
        unlimited = Chain(0, "", now, max_hops=NO_HOP_LIMIT)
        chain, hops, trail = unlimited if home is None else home.new_chain(), 1, ()
    chain = options.applied_to(chain, now)
    if (incoming := options.incoming) is not None and not options.new_chain:
        chain = _passing_on(incoming, chain, hops, now).applied_to(chain, now)
    if hops + TRAIL_LENGTH > chain.max_hops:
        trail = extend_trail(trail, label)
        check_hops(chain, hops, trail)
    return chain, hops, trail


def _passing_on(incoming: Incoming, chain: Chain, hops: int, now: float) -> Options:
    """For an endpoint that calls out itself. The request that it serves was one hop already."""
    left = NO_HOP_LIMIT if incoming.hops is None else hops + incoming.hops - 2
    return Options(
        timeout=None if incoming.deadline is None else incoming.deadline - now,
        max_hops=min(chain.max_hops, max(left, 0)),
        tokens=(*incoming.tokens, *chain.tokens)[:MAX_TOKENS],
    )


@asynccontextmanager
async def _interruptible(deadline: float | None, label: str) -> AsyncIterator[asyncio.Future[None]]:
    """The block is cancelled at the deadline, or when the future fails, and raises that cause."""
    interruption = asyncio.get_running_loop().create_future()

    def interrupt(_: object) -> None:
        if is_open and not scope.expired():
            scope.reschedule(0)

    try:
        async with asyncio.timeout_at(deadline) as scope:
            is_open = True
            interruption.add_done_callback(interrupt)
            try:
                yield interruption
            finally:
                is_open = False
    except TimeoutError:
        if not scope.expired():
            raise
        if scope.when() == deadline:
            raise deadline_error(label, started=None) from None
        interruption.result()
    finally:
        if not interruption.cancel() and not interruption.cancelled():
            interruption.exception()  # the block may have ended just as it was failed
