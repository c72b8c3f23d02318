"""The domain as an actor: other domains' calls enter its mailbox, and are checked and routed."""

from typing import TYPE_CHECKING, Any

from unknot.actors.admission.questions import QUESTIONS
from unknot.actors.border import failures, values
from unknot.actors.call import AT_DOOR, Call, deadline_error
from unknot.actors.chain import NO_HOP_LIMIT, Chain, check_hops
from unknot.transport.errors import ActorStopped, CallDenied, InvalidCall, UnknotError
from unknot.transport.workload import Failure, Item, Reply, Request

if TYPE_CHECKING:
    from unknot.actors.core import Core

MAX_OPEN_CALLS = 262_144
MAX_OPEN_BYTES = 1024**3
"""What one peer may have open here at once. A call past either is refused."""


def size_of(request: Request) -> int:
    size = 0
    for argument in request.args:  # for the usual one or two, a third of the time of `sum`
        size += len(argument)
    return size + sum(map(len, request.kwargs.values())) if request.kwargs else size


class Visitor:
    """One peer's open calls."""

    __slots__ = ("bytes", "calls", "name", "prefix")

    def __init__(self, name: str) -> None:
        self.name = name
        self.prefix = f"{name}:"
        self.calls: dict[str, RemoteReply] = {}
        self.bytes = 0


class RemoteReply:
    """The `Reply` of a call from another domain."""

    __slots__ = ("_domain", "_open", "_size", "_visitor", "call", "id")

    def __init__(self, domain: "Core", visitor: Visitor, call_id: str, size: int) -> None:
        self._domain = domain
        self._visitor = visitor
        self._size = size
        self._open = True
        self.id = call_id
        self.call: Call | None = None
        visitor.calls[call_id] = self
        visitor.bytes += size

    def done(self) -> bool:
        return not self._open

    def push(self, item: Any) -> None:
        try:
            value = values.encode(item)
        except ValueError as error:
            raise self._unsent(error) from None
        self._domain.send_quietly(self._visitor.name, Item(self.id, value))

    def set_result(self, result: Any) -> None:
        try:
            value = values.encode(result)
        except ValueError as error:
            self.set_exception(self._unsent(error))
            return
        self.cancel()
        try:  # noqa: SIM105 - `suppress` would add a quarter of a microsecond to each reply
            self._domain.port.send_call(self._visitor.name, Reply(self.id, value))
        except UnknotError:  # the caller's domain has gone
            pass

    def set_exception(self, error: BaseException) -> None:
        self.cancel()
        self._domain.send_quietly(self._visitor.name, Failure(self.id, failures.describe(error)))

    def cancel(self) -> None:
        if self._open:
            self._open = False
            del self._visitor.calls[self.id]
            self._visitor.bytes -= self._size
            if (call := self.call) is not None:
                if call.kind == "stop":
                    self._domain.watcher.forget(call)
                # The turn may run on, but the caller's edge must no longer lead to it.
                call.key, self.call = "", None

    def _unsent(self, why: ValueError) -> InvalidCall:
        label = self.call.label if self.call is not None else "the call"
        return InvalidCall(f"the reply of {label} was not sent: {why}", started=True)


class Inbound:
    def __init__(self, domain: "Core", allow: frozenset[str] | None) -> None:
        self._domain = domain
        self._allow = allow
        self._visitors: dict[str, Visitor] = {}

    def find(self, key: str) -> Call | None:
        reply = self._reply(key.partition(":")[0], key)
        return reply.call if reply is not None else None

    def receive(self, sender: str, request: Request) -> None:
        domain = self._domain
        try:
            visitor = self._visitors.get(sender) or self._welcome(sender)
            size = size_of(request)
            if len(visitor.calls) >= MAX_OPEN_CALLS or visitor.bytes + size > MAX_OPEN_BYTES:
                raise CallDenied(
                    f"domain {sender} has {len(visitor.calls):,} calls ({visitor.bytes:,} bytes) "
                    f"open in {domain.name}, which is the limit: let some finish first"
                )
        except CallDenied as error:
            domain.send_quietly(sender, Failure(request.id, failures.describe(error)))
            return
        if request.id in visitor.calls or not request.id.startswith(visitor.prefix):
            domain.on_refused(sender, "it used a call id that is in use, or is not its own")
            return
        reply = RemoteReply(domain, visitor, request.id, size)
        try:
            call = reply.call = self._read(request, reply)
            if (
                call.kind == "ask" and call.terms is None
            ):  # `_read` has checked all that `accept` does
                call.cell.post(call, request.from_turn)
            else:
                call.cell.accept(call, request.from_turn)
        except UnknotError as error:
            reply.set_exception(error)
            return
        if call.kind == "tell" and call.state != AT_DOOR:
            reply.set_result(None)
            call.reply = None
        if call.chain.deadline is not None:
            domain.deadlines.watch(call, call.chain.deadline)

    def cancel(self, sender: str, call_id: str) -> None:
        if (reply := self._reply(sender, call_id)) is not None:
            (reply.call or reply).cancel()
        else:
            self._domain.mailbox.withdraw(sender, call_id)

    def credit(self, sender: str, call_id: str, taken: int) -> None:
        reply = self._reply(sender, call_id)
        if reply is not None and reply.call is not None and reply.call.outlet is not None:
            reply.call.outlet.credit(taken)

    def has_calls_from(self, peer: str) -> bool:
        return peer in self._visitors and bool(self._visitors[peer].calls)

    def peer_lost(self, peer: str) -> None:
        if (visitor := self._visitors.pop(peer, None)) is not None:
            for reply in reversed(list(visitor.calls.values())):
                (reply.call or reply).cancel()

    def _reply(self, sender: str, call_id: str) -> RemoteReply | None:
        visitor = self._visitors.get(sender)
        return visitor.calls.get(call_id) if visitor is not None else None

    def _welcome(self, sender: str) -> Visitor:
        if self._allow is not None and sender not in self._allow:
            raise CallDenied(
                f"domain {self._domain.name} does not take calls from {sender}: "
                f"its owner must add {sender!r} to `allow`"
            )
        visitor = self._visitors[sender] = Visitor(sender)
        return visitor

    def _read(self, request: Request, reply: RemoteReply) -> Call:
        domain, address, method, kind = self._domain, request.address, request.method, request.kind
        cell = domain.cells.get(address)
        if cell is None:
            raise domain.no_such_actor(address)
        now = domain.time()
        chain = Chain(
            request.chain,
            request.origin,
            now - request.chain_age,
            request.priority,
            None if request.timeout is None else now + request.timeout,
            NO_HOP_LIMIT if request.max_hops is None else request.max_hops,
            request.trace,
        )
        if request.hops > chain.max_hops:
            check_hops(chain, request.hops, request.trail)
        if request.timeout == 0:
            raise deadline_error(f"{address}.{method}", started=False)
        if domain.hub.closing and not domain.hub.is_finishing(chain):
            raise ActorStopped(f"{address} takes no more calls: its federation is shutting down")
        args: list[Any]
        kwargs: dict[str, Any]
        if kind == "stop":
            args, kwargs = [], {}
        else:
            handlers = QUESTIONS if kind == "admission" else cell.handlers
            handler = (handlers.streams if kind == "stream" else handlers.calls).get(method)
            if handler is None:
                raise InvalidCall(handlers.explain_missing(address, method))
            args, kwargs = domain.decoders.arguments(handler, address, request.args, request.kwargs)
        call = Call(
            reply, None, None, domain, chain, request.hops, cell, kind, method, args, kwargs
        )
        call.key = request.id
        if request.trail or request.terms:
            call.trail, call.terms = request.trail, request.terms if kind == "ask" else None
        return call
