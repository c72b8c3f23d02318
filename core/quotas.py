"""What a quota and those who reserve from it say to each other, and its figures."""

from typing import Annotated, Final

from msgspec import Meta, Struct

MAX_AMOUNT: Final = 1e15
"""Whole numbers up to here are exact as floats."""
MAX_LIMITS: Final = 16
MAX_NAME: Final = 200
MAX_PAUSE: Final = 86_400.0
REQUESTS: Final = "requests"
"""The limit of which each reservation takes one, unless it names another amount."""

Name = Annotated[str, Meta(max_length=MAX_NAME)]
Named = Annotated[
    dict[Name, Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]], Meta(max_length=MAX_LIMITS)
]
Pause = Annotated[float, Meta(ge=0, le=MAX_PAUSE)]


def is_reserving(kind: str, method: str) -> bool:
    """Whether a call asks a quota for a grant. Such a wait may rightly be long."""
    return kind == "admission" and method == "reserve"


class Granted(Struct, frozen=True, array_like=True):
    """A grant. Its holder gives it back to settle, so the quota keeps no table of them."""

    tenant: Name
    slot: float
    amounts: Named
    """What is counted, for each of the quota's limits."""


class TenantInfo(Struct, frozen=True):
    """One tenant's part in a quota's last window."""

    domain: str
    tenant: str
    used: dict[str, float]
    waiting: int
    waited: float
    """For how many seconds its oldest waiter has waited."""
    refused: int
    """Since it last had neither a waiter nor a grant in the window."""


class QuotaInfo(Struct, frozen=True):
    """A quota's last window. `tenants` has the 20 that ask most, and `omitted` counts the rest."""

    address: str
    per: float
    limits: dict[str, float]
    used: dict[str, float]
    owed: dict[str, float]
    paused_for: float
    waiting: int
    tenants: list[TenantInfo]
    omitted: int
    granted: int = 0
    """Requests since the quota was spawned."""
    refused: int = 0
