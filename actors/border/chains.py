"""The parts of a chain that only some chains have, to and from a request's `Extras`."""

from msgspec.structs import replace

from unknot.actors.border.budgets import Budgets
from unknot.actors.kernel import baggage
from unknot.actors.kernel.chain import Chain
from unknot.transport.workload import Extras


def write_extras(chain: Chain, extras: Extras, budgets: Budgets) -> None:
    extras.baggage = dict(chain.baggage)
    extras.trace_state = chain.trace_state
    extras.tokens = chain.tokens
    extras.passes = chain.passes
    if chain.budget is not None:
        extras.budget = budgets.export(chain.budget)


def with_extras(chain: Chain, extras: Extras, budgets: Budgets) -> Chain:
    """Raises `InvalidCall` if they are past a limit, or malformed."""
    if not (
        extras.baggage or extras.budget or extras.trace_state or extras.tokens or extras.passes
    ):
        return chain
    return replace(
        chain,
        baggage=baggage.checked(extras.baggage),
        trace_state=extras.trace_state,
        tokens=extras.tokens,
        passes=extras.passes,
        budget=None if extras.budget is None else budgets.resolve(*extras.budget),
    )
