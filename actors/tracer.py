"""The three places at which a tracer sees the runtime. `unknot.otel` has the one that exists."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from unknot.actors.call import Call, Reply
from unknot.actors.handlers import Handler
from unknot.policies.events import Event
from unknot.transport.workload import CallKind

if TYPE_CHECKING:
    from unknot.actors.core import Core

T = TypeVar("T")
Body = Callable[..., Awaitable[Any]]


class Tracer(Protocol):
    def send(
        self,
        address: str,
        handler: Handler,
        kind: CallKind,
        reply: Reply | None,
        send: Callable[[str], T],
    ) -> T:
        """Call `send` with the text that is to travel with the call as its chain's `trace`."""

    def turn(self, call: Call, body: Body) -> Body:
        """What to run in place of `body`."""

    def event(self, domain: "Core", event: Event, about: Call | None) -> None: ...
