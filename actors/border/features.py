"""Requests that need a feature which the receiver's release may lack.

The first release skips the parts of a request that it does not know, and would run the call without
them. So a request that needs a feature moves its method into `extras`, and names no handler. Such a
receiver then refuses it, with no handshake, and the caller reports the feature by name.
"""

from collections.abc import Iterable

from unknot.core.errors import InvalidCall
from unknot.transport.workload import Extras, Request

BUDGET = "a budget"
EXACT_VALUES = "values of these types or of this size"
DELEGATED_STREAM = "a delegated stream"
FIRST_ITEM = "first_item"
FEATURES: frozenset[str] = frozenset({DELEGATED_STREAM, FIRST_ITEM, BUDGET, EXACT_VALUES, "once"})
"""What this release can honour, in the words that an error shows."""

_NO_HANDLER = "(needs a later release)"


def require(request: Request, needs: tuple[str, ...]) -> None:
    """Change the request so that only a receiver with these features runs it."""
    extras = request.extras = request.extras or Extras()
    extras.needs, extras.method, request.method = needs, request.method, _NO_HANDLER


def method_of(request: Request) -> str:
    """The method that a request calls. Raises `InvalidCall` if it needs what is lacking here."""
    extras = request.extras
    if extras is None or not extras.needs:
        return request.method
    if lacking := [need for need in extras.needs if need not in FEATURES]:
        raise lacks(request.address, extras.method, lacking)
    return extras.method


def is_first_release(error: Exception) -> bool:
    """Whether this is how the first release refuses a request with `needs`."""
    return isinstance(error, InvalidCall) and error.started is False and _NO_HANDLER in str(error)


def lacks(address: str, method: str, needs: Iterable[str]) -> InvalidCall:
    return InvalidCall(
        f"{address}.{method} was not called: its domain runs an earlier release of unknot, which "
        f"cannot honour {' or '.join(needs)}. Upgrade that domain, or call without it"
    )
