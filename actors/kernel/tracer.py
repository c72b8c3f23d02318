"""The three places at which a tracer sees the runtime. `unknot.otel` has the one that exists."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from unknot.actors.kernel.call import Body, Call
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Reply
from unknot.core.events import Event
from unknot.transport.workload import CallKind

T = TypeVar("T")


class Tracer(Protocol):
    def send(
        self,
        address: str,
        handler: Handler,
        kind: CallKind,
        reply: Reply | None,
        send: Callable[[str, str], T],
    ) -> T:
        """Call `send` with the `trace` and `trace_state` that are to travel with the call."""

    def turn(self, call: Call, body: Body) -> Body:
        """What to run in place of `body`."""

    def event(self, event: Event, about: Chain | None) -> None:
        """`about` is the chain of the call that the event befell, if there is one."""


class Tracing:
    """Holds a federation's tracer, which can be set and removed while the federation runs."""

    __slots__ = ("tracer",)

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
