"""A whole chain, to and from the form in which it is handed to a call-back."""

from unknot.actors.border.budgets import Budgets
from unknot.actors.border.chains import with_extras, write_extras
from unknot.actors.kernel.chain import NO_HOP_LIMIT, Chain
from unknot.actors.kernel.wait import Home
from unknot.core.recovery import MAX_SECONDS
from unknot.transport.workload import ChainInfo, Extras


def write_chain(chain: Chain, home: Home, budgets: Budgets) -> ChainInfo:
    now, extras = home.time(), Extras()
    write_extras(chain, extras, budgets)
    return ChainInfo(
        id=chain.id,
        origin=chain.origin,
        age=_seconds(now - chain.born),
        began=home.clock.stamp(chain.born),
        priority=chain.priority,
        timeout=None if chain.deadline is None else _seconds(chain.deadline - now),
        max_hops=None if chain.max_hops == NO_HOP_LIMIT else chain.max_hops,
        trace=chain.trace,
        extras=extras,
    )


def read_chain(info: ChainInfo, home: Home, budgets: Budgets) -> Chain:
    """Raises `InvalidCall` if a part of it is past a limit, or malformed."""
    now = home.time()
    chain = Chain(
        info.id,
        info.origin,
        home.clock.born(info.began, now - info.age),
        info.priority,
        None if info.timeout is None else now + info.timeout,
        NO_HOP_LIMIT if info.max_hops is None else info.max_hops,
        info.trace,
    )
    return with_extras(chain, info.extras, budgets)


def _seconds(span: float) -> float:
    return min(max(0.0, span), MAX_SECONDS)
