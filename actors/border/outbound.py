"""Calls from this domain to others, from the request until what answers it.

It owns the table of open calls. A call is in it until it is answered, cancelled or given up, and
only the domain that it was sent to can answer it.
"""

from collections.abc import Iterator
from typing import Any

from unknot.actors.border import arguments, chains, failures, features, values
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.peers import Peers
from unknot.actors.border.refs import DomainRefs
from unknot.actors.kernel.chain import NO_HOP_LIMIT, Chain, Options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Activity, Graph, Home, Reply, Wait
from unknot.actors.waits.streams import Inlet
from unknot.core.errors import DeadlockError, DomainUnreachable, InvalidCall, UnknotError
from unknot.core.recovery import MAX_SECONDS, Node, NodeId
from unknot.transport import workload
from unknot.transport.workload import STREAM_WINDOW, CallKind, Cancel, Credit, Extras, Request, aged
from unknot.values import VERSION

_VALUED = ("ask", "admission")
_ANSWERED_WITH_VALUES = (*_VALUED, "stream")


class RemoteCall(Wait):
    """The caller's side of a call to another domain. Both sides know it by the same key."""

    home: Home
    outbound: "Outbound"
    peer: str
    address: str
    handler: Handler
    kind: CallKind
    request: Request
    """It is kept in case the call must go to the callee's successor."""
    made_at: float
    needs: tuple[str, ...] = ()
    sent_exact: bool = False
    """Whether it holds a value in the exact form, so that the peer's release is worth noting."""
    may_have_run: bool = False
    """It was sent again after the loss of a process that may have run it."""
    closed: bool = False

    @property
    def method(self) -> str:
        return self.handler.name

    @property
    def label(self) -> str:
        return f"{self.address}.{self.handler.name}"

    @property
    def started(self) -> bool | None:
        return True if isinstance(self.reply, Inlet) and self.reply.received else None

    def is_done(self) -> bool:
        return self.closed

    def leave(self) -> None:
        if not self.closed:
            self.cancel()
        if self.owner is not None:
            self.delist()

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()
        if not self.closed:
            self.close()
            self.outbound.peers.send_quietly(self.peer, Cancel(self.key))

    def answer_with(self, error: BaseException) -> None:
        """The callee has finished with the call, so it needs no cancel."""
        if self.may_have_run and isinstance(error, UnknotError) and error.started is False:
            error.started = None
        self.close()
        self.deliver(error)

    def refuse_reply(self, why: str) -> None:
        declared = f"{self.handler.cls.__name__}.{self.method}{self.handler.signature}"
        problem = f"the reply of {self.label} was refused: {why}. The ref says {declared}"
        self.fail(InvalidCall(problem, started=True))

    def credit(self, taken: int) -> None:
        self.outbound.peers.send_quietly(self.peer, Credit(self.key, taken))

    def close(self) -> None:
        self.closed = True
        del self.outbound.calls[self.key]
        if self.expiry is not None:
            self.home.deadlines.forget(self)

    def locate(self, graph: Graph) -> NodeId | None:
        return (self.peer, self.key) if self.home.federation is graph.home.federation else None

    def target(self, graph: Graph) -> NodeId | None:
        return None if self.kind == "stream" else self.locate(graph)

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        """The callee's domain describes the call. Only a stream's reader is here."""
        reader = self.reply
        return reader.describe_reader(key, side, graph) if isinstance(reader, Inlet) else None


class Outbound:
    def __init__(
        self, home: Home, peers: Peers, decoders: values.Decoders, budgets: Budgets
    ) -> None:
        self._budgets = budgets
        self._home = home
        self._decoders = decoders
        self.peers = peers
        self.calls: dict[str, RemoteCall] = {}

    def send(
        self,
        peer: str,
        address: str,
        handler: Handler,
        kind: CallKind,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reply: Reply | None,
        owner: Activity | None,
        chain: Chain,
        hops: int,
        trail: tuple[str, ...],
        options: Options | None,
    ) -> RemoteCall:
        home = self._home
        if kind in _ANSWERED_WITH_VALUES:
            self._decoders.verify_return(handler, address)
        key, now = home.new_key(), home.time()
        request = Request(
            key,
            kind,
            address,
            handler.name,
            [],
            {},
            owner is not None,
            chain.id,
            chain.origin,
            min(now - chain.born, MAX_SECONDS) if now > chain.born else 0.0,
            chain.priority,
            None if chain.deadline is None else min(max(0.0, chain.deadline - now), MAX_SECONDS),
            None if chain.max_hops == NO_HOP_LIMIT else chain.max_hops,
            hops,
            trail,
            None if options is None else options.terms,
            chain.trace,
            began=home.clock.stamp(chain.born),
            reads=VERSION,
        )
        needs: tuple[str, ...] = ()
        try:
            if exact := arguments.write(request, args, kwargs):
                reads_exact = self.peers.reads_exact(peer, now)
                needs = arguments.suit_to_peer(request, args, kwargs, reads_exact)
        except ValueError as error:
            raise InvalidCall(
                f"the call to {address}.{handler.name} was not sent: {error}"
            ) from None
        if (
            chain.baggage
            or chain.budget is not None
            or chain.trace_state
            or chain.tokens
            or chain.passes
        ):
            request.extras = request.extras or Extras()
            chains.write_extras(chain, request.extras, self._budgets)
            if chain.budget is not None and kind not in ("stop", "admission"):  # these run no turn
                needs += (features.BUDGET,)
        if options is not None and (once := options.once) is not None:
            request.extras = request.extras or Extras()
            request.extras.once = once
            if once.tick is None:  # a receiver that is not durable may run a scheduled call twice
                needs += ("once",)
        if kind == "stream" and request.terms is not None:
            needs += (features.DELEGATED_STREAM,)
            if request.terms.sla.first_item is not None:
                needs += (features.FIRST_ITEM,)
        if needs:
            features.require(request, needs)
        if reply is None:
            reply = home.loop.create_future()
        call = RemoteCall(
            reply,
            owner,
            home,
            self,
            peer,
            address,
            handler,
            kind,
            request,
            now,
            needs,
            exact,
            key=key,
        )
        self.calls[key] = call
        if chain.deadline is not None:
            home.deadlines.watch(call, chain.deadline)
        # The call must be in the table first, since a domain on this loop can answer at once.
        try:
            self.peers.port.send_call(peer, request)
        except Exception:
            call.close()
            raise
        return call

    def take_reply(self, sender: str, message: workload.Reply, refs: DomainRefs) -> None:
        call = self._answered(sender, message.id)
        if call is None or (reply := call.reply) is None or reply.done():
            return
        if call.sent_exact:
            self.peers.learn(sender, message.reads > 0, self._home.time())
        result = None
        if call.kind in _VALUED:
            try:
                result = self._decoders.decode(
                    refs, call.handler, call.address, "return", message.value, not message.reads
                )
            except ValueError as error:
                call.refuse_reply(str(error))
                return
        call.close()
        reply.set_result(result)

    def receive(
        self, sender: str, message: workload.Failure | workload.Item, refs: DomainRefs
    ) -> bool:
        """Returns whether the call has given way in a deadlock."""
        call = self._answered(sender, message.id)
        if call is None or (reply := call.reply) is None:
            return False
        if isinstance(message, workload.Failure):
            if not message.handed_back:
                call.answer_with(revived := self._revive(call, message.error))
                return isinstance(revived, DeadlockError)
        elif not isinstance(reply, Inlet) or reply.received - reply.acknowledged >= STREAM_WINDOW:
            call.refuse_reply("it sent an item that was not asked for")
        elif not reply.done():
            try:
                reply.push(
                    self._decoders.decode(
                        refs, call.handler, call.address, "return", message.value, not message.reads
                    )
                )
            except ValueError as error:
                call.refuse_reply(str(error))
        return False

    def awaited(self) -> Iterator[NodeId]:
        for call in self.calls.values():
            if call.owner is not None:
                side = f"#{call.reply.received}" if isinstance(call.reply, Inlet) else ""
                yield call.peer, call.key + side

    def has_calls_to(self, peer: str) -> bool:
        return any(call.peer == peer for call in self.calls.values())

    def peer_lost(self, peer: str, reason: str, *, reached: bool) -> None:
        self.peers.forget(peer)
        for call in [call for call in self.calls.values() if call.peer == peer]:
            self._lose(call, reason, reached)

    def peer_replaced(self, peer: str, reason: str, *, reached: bool) -> None:
        """Send the successor, in order, each call that never started or that has a key."""
        self.peers.forget(peer)
        for call in [call for call in self.calls.values() if call.peer == peer]:
            extras = call.request.extras
            if call.started or (reached and (extras is None or extras.once is None)):
                self._lose(call, reason, reached=True)
                continue
            call.may_have_run |= reached
            try:
                self.peers.port.send_call(
                    peer, aged(call.request, self._home.time() - call.made_at)
                )
            except UnknotError as error:
                call.answer_with(error)

    def _lose(self, call: RemoteCall, reason: str, reached: bool) -> None:
        started = call.started if reached or call.may_have_run else False
        fate = "never started:" if started is False else "may have run. If that is safe,"
        call.answer_with(
            DomainUnreachable(
                f"domain {call.peer} is unreachable: {reason}. {call.label} {fate} "
                "send it again when the domain is back",
                started=started,
            )
        )

    def _revive(self, call: RemoteCall, info: workload.ErrorInfo) -> Exception:
        error = failures.revive(info, call.label, declared=self.peers.errors)
        if call.needs and features.is_first_release(error):
            self.peers.learn(call.peer, False, self._home.time())
            return features.lacks(call.address, call.method, call.needs)
        failures.note_origin(error, call.label, call.key, self.peers.errors)
        return error

    def _answered(self, sender: str, call_id: str) -> RemoteCall | None:
        """None also if the call was cancelled here, or has been failed by a release."""
        call = self.calls.get(call_id)
        if call is None or call.peer == sender:
            return call
        self._home.events.report_refused(sender, f"it answered a call that was made to {call.peer}")
        return None
