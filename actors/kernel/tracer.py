"""Shows the runtime's calls, turns and events to a federation's tracer, as plain records."""

from collections.abc import Callable
from typing import TypeVar

from unknot.actors.kernel.call import Body, Call
from unknot.actors.kernel.chain import Chain, current_options
from unknot.core.events import Event
from unknot.core.tracing import Parent, TracedCall, TracedTurn, Tracer

T = TypeVar("T")


class Tracing:
    """Holds a federation's tracer, which can be set and removed while the federation runs.

    On a call's path, `tracer` is tested before `send` or `turn` is called, which saves that call.
    """

    __slots__ = ("tracer",)

    def __init__(self) -> None:
        self.tracer: Tracer | None = None

    def send(
        self, address: str, method: str, kind: str, reply: object, send: Callable[[str, str], T]
    ) -> T:
        assert self.tracer is not None
        options = current_options.get()
        begins_chain = options is not None and options.new_chain
        return self.tracer.send(TracedCall(address, method, kind, reply, begins_chain), send)

    def turn(self, call: Call, body: Body) -> Body:
        assert self.tracer is not None
        actor_class, parent = type(call.mailbox.actor).__name__, _parent(call.chain)
        turn = TracedTurn(
            actor_class, call.address, call.method, call.kind, bool(call.reply), call.hops, parent
        )
        return self.tracer.turn(turn, body)

    def event(self, event: Event, about: Chain | None) -> None:
        if self.tracer is not None:
            self.tracer.event(event, None if about is None else _parent(about))


def _parent(chain: Chain) -> Parent:
    return Parent(chain.trace, chain.trace_state)
