"""Calls from other domains, from when the domain's mailbox opens them until they are answered.

It owns the table of each peer's open calls. A request is held to `allow`, to the limits below and
to its handler's annotations. It then goes to the router, like a call from inside the domain.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol
from weakref import WeakValueDictionary

from unknot.actors.border import values
from unknot.actors.border.access import Access
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.chains import read_chain
from unknot.actors.border.peers import Peers
from unknot.actors.border.receipts import attach_key
from unknot.actors.border.refs import DomainRefs
from unknot.actors.kernel.call import BLOCKED, Call
from unknot.actors.kernel.chain import Chain, check_hops
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Activity, Graph, Home, Vertex, deadline_error
from unknot.actors.waits.streams import StreamCall
from unknot.core.address import domain_of
from unknot.core.errors import CallDenied, InvalidCall, UnknotError
from unknot.core.recovery import Node
from unknot.transport.workload import CallKind, Item, Reply, Request, aged

MAX_OPEN_CALLS = 262_144
MAX_OPEN_BYTES = 1024**3
"""What one domain may have open here at once. A call past either is refused."""


_MAX_TABLES = 8192
_NO_WAIT = 1e-4


class InboundRouter(Protocol):
    """The router, as inbound calls use it. Each method raises why the call cannot start."""

    def resolve_inbound(
        self, address: str, kind: CallKind, chain: Chain, sender: str | None
    ) -> Mailbox: ...

    def handler_for(self, mailbox: Mailbox, kind: CallKind, method: str) -> Handler: ...

    def deliver(self, mailbox: Mailbox, call: Call, from_turn: bool) -> None: ...


class Gate(Vertex, Protocol):
    """What held calls wait for."""

    def let_in(self, needed: "RemoteReply") -> None: ...


class HeldCall(Activity):
    """A call that waits at the border, as a vertex of the wait graph."""

    reply: "RemoteReply"
    gate: Gate
    may_run: bool
    """Whether a knot through it is undone by letting it in, and not by failing a call."""

    @property
    def address(self) -> str:
        return self.reply.request.address

    @property
    def label(self) -> str:
        return f"{self.address}.{self.method}"

    def let_in(self) -> None:
        self.gate.let_in(self.reply)

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        edges = graph.edges_to([self.gate])
        return graph.node_for(key, "held" if self.may_run else "queued", edges, self)


class Usage:
    """What all the nodes of one domain have open here."""

    __slots__ = ("__weakref__", "bytes", "calls")

    def __init__(self) -> None:
        self.calls = self.bytes = 0


class OpenCalls:
    """One peer's open calls."""

    __slots__ = ("calls", "domain", "peer", "prefix", "usage")

    def __init__(self, peer: str, usage: Usage) -> None:
        self.peer, self.domain, self.usage = peer, domain_of(peer), usage
        self.prefix = f"{peer}:"
        self.calls: dict[str, RemoteReply] = {}


class RemoteReply:
    """The `Reply` of a call from another domain."""

    __slots__ = (
        "_open",
        "_peers",
        "_size",
        "_table",
        "arrived",
        "call",
        "held",
        "id",
        "request",
    )

    arrived: float
    """The time that `request` counts its age and its timeout from."""

    def __init__(self, peers: Peers, table: OpenCalls, request: Request, size: int) -> None:
        self._peers = peers
        self._table = table
        self._size = size
        self._open = True
        self.id = request.id
        self.request = request
        self.held: HeldCall | None = None
        """Set while the call waits to be let in. It has no `call` meanwhile."""
        self.call: Call | None = None
        table.calls[request.id] = self
        table.usage.calls += 1
        table.usage.bytes += size

    @property
    def peer(self) -> str:
        return self._table.peer

    def done(self) -> bool:
        return not self._open

    def push(self, item: Any) -> None:
        try:
            value = values.encode(item)
        except ValueError as error:
            raise self._unsent(error) from None
        self._peers.send_quietly(self._table.peer, Item(self.id, value))

    def set_result(self, result: Any) -> None:
        try:
            value = values.encode(result)
        except ValueError as error:
            self.set_exception(self._unsent(error))
            return
        self.cancel()
        try:  # noqa: SIM105 - `suppress` would add a quarter of a microsecond to each reply
            self._peers.port.send_call(self._table.peer, Reply(self.id, value))
        except UnknotError:  # the caller's domain has gone
            pass

    def set_exception(self, error: BaseException) -> None:
        call = self.call
        self.cancel()
        self._peers.send_failure(self._table.peer, self.id, error, call)

    def cancel(self) -> None:
        if self._open:
            self._open = False
            del self._table.calls[self.id]
            self._table.usage.calls -= 1
            self._table.usage.bytes -= self._size
            if (call := self.call) is not None:
                if call.kind == "stop":
                    call.site.watcher.forget(call)
                # The turn may run on, but the caller's edge must no longer lead to it.
                call.home.vertices.withdraw(call)
                self.call = None

    def give_up(self, *, is_cut_off: bool) -> None:
        """Its caller has gone. If that `is_cut_off`, a run that it waited for goes on."""
        if is_cut_off and self.call is not None:
            self.call.cut_off()
        (self.call or self).cancel()

    def start_over(self) -> "RemoteReply":
        """A reply in the place of this one, whose call was cancelled before it started."""
        again = RemoteReply(self._peers, self._table, self.request, self._size)
        again.arrived = self.arrived
        return again

    def _unsent(self, why: ValueError) -> InvalidCall:
        label = self.call.label if self.call is not None else "the call"
        return InvalidCall(f"the reply of {label} was not sent: {why}", started=True)


class Inbound:
    def __init__(
        self,
        home: Home,
        peers: Peers,
        router: InboundRouter,
        refs: DomainRefs,
        decoders: values.Decoders,
        budgets: Budgets,
        access: Access,
    ) -> None:
        self._home = home
        self._peers = peers
        self._router = router
        self._refs = refs
        self._decoders = decoders
        self._budgets = budgets
        self._access = access
        self._is_guarded = access.allow is not None or access.admins is not None
        self._tables: dict[str, OpenCalls] = {}
        self._usages: WeakValueDictionary[str, Usage] = WeakValueDictionary()
        self._gate: Callable[[RemoteReply], None] | None = None

    def use_gate(self, gate: Callable[[RemoteReply], None] | None) -> None:
        """While there is one, it decides about each new call."""
        self._gate = gate

    def find(self, key: str) -> Call | None:
        reply = self._reply(key.partition(":")[0], key)
        return reply.call if reply is not None else None

    def vertex(self, key: str) -> Call | HeldCall | None:
        reply = self._reply(key.partition(":")[0], key)
        return reply.call or reply.held if reply is not None else None

    def receive(self, sender: str, request: Request, size: int) -> None:
        try:
            table = self._tables.get(sender) or self._new_table(sender)
            if self._is_guarded and table.domain != self._home.name:
                self._access.check_domain(table.domain, request.kind)
            usage = table.usage
            if usage.calls >= MAX_OPEN_CALLS or usage.bytes + size > MAX_OPEN_BYTES:
                raise CallDenied(
                    f"domain {table.domain} has {usage.calls:,} calls ({usage.bytes:,} bytes) "
                    f"open in {self._home.name}, which is the limit: let some finish first"
                )
        except CallDenied as error:
            self._peers.send_failure(sender, request.id, error)
            return
        if request.id in table.calls or not request.id.startswith(table.prefix):
            problem = "it used a call id that is in use, or is not its own"
            self._home.events.report_refused(sender, problem)
            return
        reply = RemoteReply(self._peers, table, request, size)
        if self._gate is not None:
            reply.arrived = self._home.time()
            self._gate(reply)
            return
        try:
            self._route(sender, table.domain, request, reply)
        except UnknotError as error:
            reply.set_exception(error)

    def peers(self) -> list[str]:
        """Those that have called, and have not been lost since."""
        return list(self._tables)

    def replies(self) -> Iterator[RemoteReply]:
        """The open calls, each peer's in the order in which it sent them."""
        return (reply for table in self._tables.values() for reply in table.calls.values())

    def hold(self, reply: RemoteReply, gate: Gate, *, may_run: bool) -> None:
        home, request, info = self._home, reply.request, reply.request.chain
        born = home.clock.born(info.began, reply.arrived - info.age)
        chain = Chain(info.id, info.origin, born, info.priority)
        reply.held = HeldCall(
            reply, None, home, chain, request.hops, request.method, gate, may_run, key=request.id
        )

    def let_in(self, reply: RemoteReply) -> None:
        if (waited := self._home.time() - reply.arrived) > _NO_WAIT:
            reply.request = aged(reply.request, waited)
        reply.held = None
        try:
            self._route(reply.peer, domain_of(reply.peer), reply.request, reply)
        except UnknotError as error:
            reply.set_exception(error)

    def cancel(self, sender: str, call_id: str, *, is_cut_off: bool) -> None:
        if (reply := self._reply(sender, call_id)) is not None:
            reply.give_up(is_cut_off=is_cut_off)

    def credit(self, sender: str, call_id: str, taken: int) -> None:
        reply = self._reply(sender, call_id)
        if reply is not None and isinstance(reply.call, StreamCall):
            reply.call.credit(taken)

    def has_calls_from(self, peer: str) -> bool:
        return peer in self._tables and bool(self._tables[peer].calls)

    def peer_lost(self, peer: str) -> None:
        if (table := self._tables.pop(peer, None)) is not None:
            for reply in reversed(list(table.calls.values())):
                reply.give_up(is_cut_off=True)

    def _new_table(self, peer: str) -> OpenCalls:
        if len(self._tables) >= _MAX_TABLES:  # clients that were killed while they were idle
            self._tables = {name: table for name, table in self._tables.items() if table.calls}
        usage = self._usages.setdefault(domain_of(peer), Usage())
        return self._tables.setdefault(peer, OpenCalls(peer, usage))

    def _reply(self, sender: str, call_id: str) -> RemoteReply | None:
        table = self._tables.get(sender)
        return table.calls.get(call_id) if table is not None else None

    def _route(self, sender: str, domain: str, request: Request, reply: RemoteReply) -> None:
        home, address, kind = self._home, request.address, request.kind
        method = request.method
        now = reply.arrived = home.time()
        chain = read_chain(request.chain, home, self._budgets, now)
        if request.hops > chain.max_hops:
            check_hops(chain, request.hops, request.trail)
        if request.chain.timeout == 0:
            raise deadline_error(f"{address}.{method}", started=False)
        exempt = domain == home.name or (self._is_guarded and self._access.is_admin_stop(kind))
        mailbox = self._router.resolve_inbound(address, kind, chain, None if exempt else domain)
        handler = self._router.handler_for(mailbox, kind, method)
        args, kwargs = self._decoders.arguments(
            self._refs, handler, address, request.args, request.kwargs
        )
        call = reply.call = (StreamCall if kind == "stream" else Call)(
            reply,
            None,
            home,
            chain,
            request.hops,
            method,
            mailbox,
            kind,
            args,
            kwargs,
            None,
            sender,
            None,
            request.id,
            0,
            now,
            key=request.id,
        )
        if request.trail or request.terms:
            call.trail = request.trail
            call.terms = request.terms if kind in ("ask", "stream") else None
        if request.call_key is not None:
            attach_key(call, request.call_key)
        self._router.deliver(mailbox, call, request.from_turn)
        if kind == "tell" and call.state is not BLOCKED:
            call.acknowledge()
