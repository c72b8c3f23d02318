"""What a tracer is shown of the runtime: calls as they are sent, turns and events."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from unknot.core.events import Event

T = TypeVar("T")
Body = Callable[..., Awaitable[Any]]


class Parent(NamedTuple):
    """The W3C trace context that travels with a call. It may be any text from another domain."""

    traceparent: str = ""
    tracestate: str = ""


class TracedCall(NamedTuple):
    """A call that is about to be sent."""

    address: str
    method: str
    kind: str
    reply: object
    """Where its outcome goes. It is a future if the sender awaits one."""
    begins_chain: bool
    """Whether the sender asked for a new chain."""


class TracedTurn(NamedTuple):
    """A turn that is about to run."""

    actor_class: str
    address: str
    method: str
    kind: str
    has_reply: bool
    hops: int
    parent: Parent


class Tracer(Protocol):
    """Records a federation's work. `unknot.otel` has the one that exists."""

    def send(self, call: TracedCall, send: Callable[[str, str], T]) -> T:
        """Call `send` with the two parts of the `Parent` that is to travel with the call."""

    def turn(self, turn: TracedTurn, body: Body) -> Body:
        """What to run in place of `body`."""

    def event(self, event: Event, about: Parent | None) -> None:
        """Note an event. `about` came with the call that it befell, if there is one."""
