"""Pairs of text that travel down a chain. A chain's baggage is never changed, only replaced.

The values of a federation's `carry` variables travel in it too, under keys that handlers do not
see. So a domain that carries no variable still passes them on.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Final

from unknot.core.errors import InvalidCall

MAX_PAIRS: Final = 64
MAX_BYTES: Final = 8192
"""The limits of W3C Baggage."""

RESERVED: Final = "unknot."
_CARRIED: Final = RESERVED + "carry."
_UNSET: Final = object()

Baggage = Mapping[str, str]
Carry = tuple[ContextVar[Any], ...]

NO_BAGGAGE: Final[Baggage] = MappingProxyType({})


def problem_with(baggage: Baggage) -> str | None:
    if len(baggage) > MAX_PAIRS:
        return f"baggage may hold {MAX_PAIRS} pairs, and this has {len(baggage):,}"
    try:
        size = sum(len(key.encode()) + len(value.encode()) for key, value in baggage.items())
    except UnicodeError as error:
        return f"baggage must be valid Unicode: {error}"
    if size > MAX_BYTES:
        return f"baggage may hold {MAX_BYTES:,} bytes, and this has {size:,}"
    return None


def checked(baggage: Baggage) -> Baggage:
    if (problem := problem_with(baggage)) is not None:
        raise InvalidCall(f"the call was not made: {problem}. Pass large values as arguments")
    return baggage


def visible(baggage: Baggage) -> dict[str, str]:
    return {key: value for key, value in baggage.items() if not key.startswith(RESERVED)}


def with_carried(baggage: Baggage, carry: Carry) -> Baggage:
    """Add the variables' current values. The result is `baggage` itself if nothing differs."""
    result = baggage
    for variable in carry:
        key, value = _CARRIED + variable.name, variable.get(_UNSET)
        if value is _UNSET or value == baggage.get(key):
            continue
        if not isinstance(value, str | None):
            raise InvalidCall(
                f"the call was not made: the carried variable {variable.name!r} holds a "
                f"{type(value).__name__}. Set it to a str, or to None"
            )
        result = {other: text for other, text in result.items() if other != key}
        if value is not None:
            result[key] = str.__str__(value)
    return result if result is baggage else checked(result)


def set_carried(baggage: Baggage, carry: Carry) -> None:
    for variable in carry:
        if (value := baggage.get(_CARRIED + variable.name)) is not None:
            variable.set(value)
