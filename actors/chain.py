"""A chain is a first call and all that follows from it. Its limits travel with it."""

import enum
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Final, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from unknot.transport.admission import Terms
from unknot.transport.checks import require_count, require_positive, require_type
from unknot.transport.errors import HopLimitExceeded

DEFAULT_MAX_HOPS: Final = 128
NO_HOP_LIMIT: Final = 2**62
TRAIL_LENGTH: Final = 32
"""A chain records its path only this close to its hop limit, so that other calls pay nothing."""


class Chain(Struct, frozen=True, gc=False):
    id: int
    origin: str
    born: float
    priority: int = 0
    deadline: float | None = None
    max_hops: int = DEFAULT_MAX_HOPS
    trace: str = ""
    """The W3C `traceparent` of the last traced call. A domain that is not traced passes it on."""

    def is_same(self, other: "Chain") -> bool:
        return self.id == other.id and self.origin == other.origin


UNBORN: Final = Chain(0, "", 0.0, max_hops=0)
"""Stands for the new chain of a note until its turn makes a call. No fast path lets it pass."""


class Options(Struct, frozen=True):
    timeout: float | None = None
    priority: int | None = None
    max_hops: int | None = None
    new_chain: bool = False
    joined: bool = False
    """The turn is known to wait for the call, by a way that cannot be read from its tasks."""
    terms: Terms | None = None
    trace: str | None = None

    def applied_to(self, chain: Chain, now: float) -> Chain:
        deadline = chain.deadline
        if self.timeout is not None and (deadline is None or now + self.timeout < deadline):
            deadline = now + self.timeout
        return replace(
            chain,
            deadline=deadline,
            priority=chain.priority if self.priority is None else self.priority,
            max_hops=chain.max_hops if self.max_hops is None else self.max_hops,
            trace=chain.trace if self.trace is None else self.trace,
        )


current_options: ContextVar[Options | None] = ContextVar("unknot.options", default=None)


class _Keep(enum.Enum):
    KEEP = "keep"


def call_options(
    *,
    timeout: float | None = None,
    priority: int | None = None,
    max_hops: int | _Keep | None = _Keep.KEEP,
    new_chain: bool = False,
) -> AbstractContextManager[None]:
    """Set the terms of each call made in the block. They travel down the call's chain.

    `timeout` never extends the chain's deadline or an outer block's timeout. A higher `priority`
    is spared in a deadlock. `max_hops=None` lifts the hop limit. With `new_chain`, a call inherits
    nothing.
    """
    changes: dict[str, Any] = {}
    if timeout is not None:
        require_positive("timeout", timeout, or_zero=True)
        changes["timeout"] = timeout
    if priority is not None:
        require_count("priority", priority, least=-(2**63))
        changes["priority"] = priority
    if max_hops is None:
        changes["max_hops"] = NO_HOP_LIMIT
    elif max_hops is not _Keep.KEEP:
        require_count("max_hops", max_hops)
        changes["max_hops"] = max_hops
    require_type("new_chain", new_chain, bool)
    if new_chain:
        changes["new_chain"] = True
    return changed_options(**changes)


def changed_options(**changes: Any) -> AbstractContextManager[None]:
    return _OptionsBlock(changes)


class _OptionsBlock:
    """Not a `contextmanager`: as a decorator, that would end before an `async def` began."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._changes: dict[str, Any] | None = changes

    def __enter__(self) -> None:
        changes, self._changes = self._changes, None
        if changes is None:
            raise RuntimeError("this call_options(...) has been used: call it anew for each block")
        outer = current_options.get() or Options()
        if "timeout" in changes and outer.timeout is not None and not changes.get("new_chain"):
            changes["timeout"] = min(changes["timeout"], outer.timeout)
        self._token = current_options.set(replace(outer, **changes))

    def __exit__(self, *error: object) -> None:
        current_options.reset(self._token)

    def __call__(self, function: object) -> NoReturn:
        raise TypeError("call_options is no decorator: put the calls in `with call_options(...):`")


def check_hops(chain: Chain, hops: int, trail: tuple[str, ...]) -> None:
    if hops > chain.max_hops:
        raise HopLimitExceeded(
            f"the chain passed its limit of {chain.max_hops} hops, {_describe(trail)}. Finish the "
            "work instead of handing it on, or raise the limit with call_options(max_hops=...)"
        )


def _describe(trail: tuple[str, ...]) -> str:
    for period in range(1, len(trail) // 2 + 1):
        repeated = max(period, len(trail) // 2)
        if trail[-repeated:] == trail[-repeated - period : -period]:
            return "repeating " + " -> ".join(trail[-period - 1 :])
    return "ending with " + " -> ".join(trail[-8:])
