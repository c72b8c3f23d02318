"""A chain, to and from the one form in which it leaves its domain."""

from unknot.actors.border.budgets import Budgets
from unknot.actors.kernel.baggage import NO_BAGGAGE, checked
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.wait import Home
from unknot.core.recovery import MAX_SECONDS
from unknot.transport.workload import ChainInfo


def write_chain(chain: Chain, home: Home, budgets: Budgets, now: float) -> ChainInfo:
    age = now - chain.born
    return ChainInfo(
        chain.id,
        chain.origin,
        age if 0.0 <= age <= MAX_SECONDS else _seconds(age),
        home.clock.stamp(chain.born),
        chain.priority,
        None if chain.deadline is None else _seconds(chain.deadline - now),
        chain.max_hops,
        chain.trace,
        chain.trace_state,
        dict(chain.baggage) if chain.baggage else None,
        None if chain.budget is None else budgets.export(chain.budget),
        chain.tokens,
        chain.passes,
    )


def read_chain(info: ChainInfo, home: Home, budgets: Budgets, now: float) -> Chain:
    """Raises `InvalidCall` if a part of it is past a limit, or malformed."""
    return Chain(
        info.id,
        info.origin,
        home.clock.born(info.began, now - info.age),
        info.priority,
        None if info.timeout is None else now + info.timeout,
        info.max_hops,
        info.trace,
        info.trace_state,
        checked(info.baggage) if info.baggage else NO_BAGGAGE,
        None if info.budget is None else budgets.resolve(*info.budget),
        info.tokens,
        info.passes,
    )


def _seconds(span: float) -> float:
    return min(max(0.0, span), MAX_SECONDS)
