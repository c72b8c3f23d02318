"""Chains, and the options that change their terms.

A chain is a first call and all that follows from it. `Chain` is immutable: a call that changes a
term passes a copy on, so no call can change the terms of the calls above it.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Final, NoReturn, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from unknot.actors.kernel.baggage import NO_BAGGAGE, Baggage, checked
from unknot.core.errors import HopLimitExceeded
from unknot.core.keys import CallKey
from unknot.core.terms import Terms
from unknot.policies.budget import Budget

T = TypeVar("T")

DEFAULT_MAX_HOPS: Final = 128
NO_HOP_LIMIT: Final = 2**62
TRAIL_LENGTH: Final = 32
"""A chain records its path only this close to its hop limit, so that other calls pay nothing."""


class Chain(Struct, frozen=True, gc=False):
    """A chain's identity, and the terms that travel down it."""

    id: int
    origin: str
    born: float
    priority: int = 0
    deadline: float | None = None
    max_hops: int = DEFAULT_MAX_HOPS
    trace: str = ""
    """The W3C `traceparent` of the last traced call. A domain that is not traced passes it on."""
    trace_state: str = ""
    """The `tracestate` that goes with it."""
    baggage: Baggage = NO_BAGGAGE
    budget: Budget | None = None
    tokens: tuple[str, ...] = ()
    """Those of other apps, which came with the chain from outside, newest first."""
    passes: tuple[str, ...] = ()
    """One from each reentrant actor that waits above the call, newest last."""

    @property
    def name(self) -> str:
        """What users know it by."""
        return f"{self.origin}:{self.id}"

    def is_same(self, other: "Chain") -> bool:
        return self.id == other.id and self.origin == other.origin


class Incoming(Struct):
    """What came with a request from outside the federation."""

    tokens: tuple[str, ...]
    deadline: float | None
    hops: int | None
    is_given_up: bool = False
    """Set once the chain that one of its calls had joined is cancelled."""


class Scope(Protocol):
    """Where in a run the running code is."""

    def is_in_step(self) -> bool: ...

    def key_for(self, address: str, method: str) -> CallKey:
        """The key of the step's next call there. Outside a step it raises `InvalidCall`."""

    def call_id(self) -> str | None:
        """The step's own key."""

    async def stand_by(self, work: Awaitable[T]) -> T:
        """Await what a deploy need not wait for, since it can be taken up again."""

    async def spend(self, draw: Callable[[], Awaitable[None]]) -> None:
        """Spend so that a restart neither refills the budget nor spends again."""


class Options(Struct, frozen=True):
    """What the enclosing `call_options` blocks have set."""

    timeout: float | None = None
    priority: int | None = None
    max_hops: int | None = None
    new_chain: bool = False
    joined: bool = False
    """True if the turn waits for the call in a way that cannot be read from its tasks."""
    terms: Terms | None = None
    trace: str | None = None
    trace_state: str | None = None
    baggage: Baggage | None = None
    budget: Budget | None = None
    born: float | None = None
    """If set, a chain that begins in the block counts as having begun then."""
    call_key: CallKey | None = None
    incoming: Incoming | None = None
    """Set in a `called_back` block."""
    tokens: tuple[str, ...] = ()
    scope: Scope | None = None
    """Set in a run."""
    is_persistent: bool = False
    """Set for each try of a call that is sent again while its receiver is away."""
    stays_here: bool = False
    """Set for a stored call that goes to its own actor, and so needs no route."""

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
            trace_state=chain.trace_state if self.trace_state is None else self.trace_state,
            baggage=checked({**chain.baggage, **self.baggage}) if self.baggage else chain.baggage,
            budget=self.budget or chain.budget,
            tokens=self.tokens or chain.tokens,
        )

    def step_key(self) -> str | None:
        return None if self.scope is None else self.scope.call_id()

    def changes(self) -> dict[str, Any]:
        """The options that are set, as `changed_options` takes them."""
        fields = zip(self.__struct_fields__, astuple(self), astuple(Options()), strict=True)
        return {name: value for name, value, default in fields if value is not default}


current_options: ContextVar[Options | None] = ContextVar("unknot.options", default=None)


def changed_options(**changes: Any) -> AbstractContextManager[None]:
    """A block in which these fields of `Options` are changed. The values are not checked."""
    return _OptionsBlock(changes)


class _OptionsBlock:
    """A block with changed options.

    It is no `contextmanager`: as a decorator, that would end before an `async def` began.
    """

    def __init__(self, changes: dict[str, Any]) -> None:
        self._changes: dict[str, Any] | None = changes

    def __enter__(self) -> None:
        changes, self._changes = self._changes, None
        if changes is None:
            raise RuntimeError("this call_options(...) has been used: call it anew for each block")
        outer = current_options.get() or Options()
        if "timeout" in changes and outer.timeout is not None and not changes.get("new_chain"):
            changes["timeout"] = min(changes["timeout"], outer.timeout)
        if changes.get("baggage") is not None and outer.baggage:
            changes["baggage"] = {**outer.baggage, **changes["baggage"]}
        if callable(open_budget := changes.get("budget")):  # its outer budget is known only now
            changes["budget"] = open_budget()
        self._token = current_options.set(replace(outer, **changes))

    def __exit__(self, *error: object) -> None:
        current_options.reset(self._token)

    def __call__(self, function: object) -> NoReturn:
        raise TypeError("call_options is no decorator: put the calls in `with call_options(...):`")


def extend_trail(trail: tuple[str, ...], label: str) -> tuple[str, ...]:
    return (*trail[1 - TRAIL_LENGTH :], label)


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
