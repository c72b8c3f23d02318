"""Calls from this domain to others, from the request until what answers it.

It owns the table of open calls. A call is in it until it is answered, cancelled or given up, and
only the domain that it was sent to can answer it.
"""

from collections.abc import Iterator
from typing import Any

from unknot.actors.border import failures, values
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.chains import write_chain
from unknot.actors.border.peers import Peers
from unknot.actors.border.refs import DomainRefs
from unknot.actors.border.routes import Routes
from unknot.actors.kernel.call import kind_of
from unknot.actors.kernel.chain import Chain, Options
from unknot.actors.kernel.deadlines import Timer
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Activity, Graph, Home, Reply, Wait
from unknot.actors.waits.streams import Inlet
from unknot.core.address import domain_of, is_spread_node
from unknot.core.errors import DeadlockError, DomainUnreachable, InvalidCall, UnknotError
from unknot.core.quotas import is_reserving
from unknot.core.recovery import Node, NodeId
from unknot.core.shares import Shares, partition_of
from unknot.core.spans import YOUNG, Ending, Mark, Span, type_of
from unknot.transport import workload
from unknot.transport.reliable.link import ReliableLink
from unknot.transport.workload import STREAM_WINDOW, CallKind, Cancel, Credit, Request, aged

Outgoing = tuple[str, Handler, CallKind, tuple[Any, ...], dict[str, Any]]
"""A call as a ref makes it: the address, the handler, the kind and the arguments."""

_ASK_AFTER = 0.2
"""A call that a node has not answered for this long may have gone to one that has left."""
_TAKEOVER_SECONDS = 3.5
"""The longest lease, and the time that other nodes take to see it lapse."""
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
    parent: Mark
    """The mark of the turn or step that made it, if spans were being recorded."""
    sent_at: float
    """When it was first sent."""
    may_have_run: bool = False
    """It was sent again after the loss of a process that may have run it."""
    lost_at: float | None = None
    """When its node was first lost. It waits for newer shares until that node's lease is over."""
    closed: bool = False
    is_given_up: bool = False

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

    def is_expected(self) -> bool:
        return is_reserving(self.kind, self.method)

    def leave(self) -> None:
        if not self.closed:
            self.cancel()
        if self.owner is not None:
            self.delist()

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()
        if not self.closed:
            self.is_given_up = True
            self.close()
            self.outbound.peers.send_quietly(self.peer, Cancel(self.key, self.was_cut_off()))

    def answer_with(self, error: BaseException) -> None:
        """The callee has finished with the call, so it needs no cancel."""
        if self.may_have_run and isinstance(error, UnknotError) and error.started is False:
            error.started = None
        self.failure = type_of(error)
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
        if self.home.recorder.is_on:
            born = self.made_at - self.request.chain.age
            if self.failure or self.home.time() - born >= YOUNG:
                self.home.recorder.ended(self, born)

    def began(self) -> float:
        return self.sent_at

    def span(self, now: float) -> Span:
        ending: Ending = "failed" if self.failure else "cancelled" if self.is_given_up else "done"
        return Span(
            chain=f"{self.request.chain.origin}:{self.request.chain.id}",
            mark=self.marked(),
            parent=self.parent,
            kind=kind_of(self.kind, self.method),
            name=self.label,
            node=self.home.node,
            hops=self.request.hops,
            sent=self.began(),
            ended=now,
            ending=ending if self.closed else "open",
            error=self.failure,
            id=self.key,
            is_away=True,
        )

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
        self._routes = Routes()
        self._timer: Timer | None = None
        """There is one while calls to other nodes of a spread domain are open."""

    def send(
        self,
        outgoing: Outgoing,
        reply: Reply | None,
        owner: Activity | None,
        chain: Chain,
        hops: int,
        trail: tuple[str, ...],
        options: Options | None,
    ) -> RemoteCall:
        address, handler, kind, args, kwargs = outgoing
        home = self._home
        if kind in _ANSWERED_WITH_VALUES:
            self._decoders.verify_return(handler, address)
        try:
            encoded, named = values.encode_arguments(args, kwargs)
        except ValueError as error:
            raise InvalidCall(
                f"the call to {address}.{handler.name} was not sent: {error}"
            ) from None
        key, now = home.new_key(), home.time()
        request = Request(
            key,
            kind,
            address,
            handler.name,
            encoded,
            named,
            owner is not None,
            write_chain(chain, home, self._budgets, now),
            hops,
            trail,
        )
        if options is not None:
            request.terms, request.call_key = options.terms, options.call_key
        peer, request.epoch = self._routes.to(address)
        if request.epoch and peer != home.node:
            if self._timer is None:
                self._time_from(now)
            if self._routes.is_first_call_to(peer):
                self._ask(domain_of(peer))
        if reply is None:
            reply = home.loop.create_future()
        parent: Mark = 0
        if owner is not None and home.recorder.is_on:
            parent = (options and options.step_key()) or owner.mark or owner.marked()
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
            parent,
            now,
            key=key,
        )
        self.calls[key] = call
        if chain.deadline is not None:
            home.deadlines.watch(call, chain.deadline)
        # The call must be in the table first, since a domain on this loop can answer at once.
        try:
            self.peers.port.send_call(peer, request)
        except Exception as error:
            call.failure = type_of(error)
            call.close()
            raise
        return call

    def take_reply(self, sender: str, message: workload.Reply, refs: DomainRefs) -> None:
        call = self._answered(sender, message.id)
        if call is None or (reply := call.reply) is None or reply.done():
            return
        result = None
        if call.kind in _VALUED:
            try:
                result = self._decoders.decode(
                    refs, call.handler, call.address, "return", message.value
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
            error = failures.revive(message.error, call.label, declared=self.peers.errors)
            failures.note_origin(error, call.label, call.key, self.peers.errors)
            call.answer_with(error)
            return isinstance(error, DeadlockError)
        if not isinstance(reply, Inlet) or reply.received - reply.acknowledged >= STREAM_WINDOW:
            call.refuse_reply("it sent an item that was not asked for")
        elif not reply.done():
            try:
                reply.push(
                    self._decoders.decode(refs, call.handler, call.address, "return", message.value)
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

    def peer_lost(self, peer: str, reason: str, *, reached: bool, is_replaced: bool) -> None:
        """Send a successor, in order, each call that never started or whose key allows it."""
        domain, again = domain_of(peer), []
        is_spread = is_spread_node(peer) or peer in self._routes.known
        lost = [call for call in self.calls.values() if call.peer == peer]
        self._keep_routes(domain, apart_from=lost)
        for call in lost:
            key = call.request.call_key
            is_safe = not (call.started or (reached and not (key and key.may_be_resent)))
            if is_safe and (self._may_find_owner(call) if is_spread else is_replaced):
                call.may_have_run |= reached
                again.append(call)
            else:
                self._lose(call, reason, reached or bool(call.started))
        self._resend(again)

    def take_shares(self, sender: str, shares: Shares) -> None:
        """The sender has dropped the calls that it left unanswered and that have earlier epochs."""
        domain, routes = domain_of(sender), self._routes
        is_wanted = domain in routes.known or domain == self._home.name or self.has_calls_to(domain)
        if not is_wanted or any(domain_of(node) != domain for node in shares.nodes()):
            return
        routes.learn(domain, shares)
        void = [
            call
            for call in self.calls.values()
            if call.peer == sender
            and shares.members
            and call.request.epoch < shares.epochs[partition_of(call.address)]
        ]
        self._keep_routes(domain, apart_from=void)
        self._resend(void)
        peers = dict.fromkeys(call.peer for call in self.calls.values())
        for peer in [each for each in peers if domain_of(each) == domain and self._has_gone(each)]:
            self.peers.port.link.lose(peer, "the node that had its actor has gone")

    def close(self) -> None:
        if self._timer is not None:
            self._timer.set(None)
        self._timer = None

    def _has_gone(self, peer: str) -> bool:
        """A node that has given up its whole share is waited for only if calls have reached it."""
        domain, link = domain_of(peer), self.peers.port.link
        if (shares := self._routes.known.get(domain)) is None:
            return peer != domain
        states = {each.node: each.state for each in shares.members}
        if states.get(peer) == "leaving" and not shares.share_of(peer):
            return isinstance(link, ReliableLink) and link.is_greeting(peer)
        return peer not in states

    def _may_find_owner(self, call: RemoteCall) -> bool:
        if self._routes.to(call.address)[0] != call.peer:
            call.lost_at = None
            return True
        now = self._home.time()
        call.lost_at = now if call.lost_at is None else call.lost_at
        return now - call.lost_at < _TAKEOVER_SECONDS

    def _keep_routes(self, domain: str, apart_from: list[RemoteCall]) -> None:
        if domain in self._routes.known:
            going = set(apart_from)
            calls = (
                c for c in self.calls.values() if c not in going and domain_of(c.peer) == domain
            )
            self._routes.keep(domain, ((c.address, (c.peer, c.request.epoch)) for c in calls))

    def _resend(self, calls: list[RemoteCall]) -> None:
        now = self._home.time()
        for call in calls:
            if call.closed:  # a node on this loop may answer one before the next is sent
                continue
            request = call.request = aged(call.request, now - call.made_at)
            call.made_at, (call.peer, request.epoch) = now, self._routes.to(call.address)
            try:
                self.peers.port.send_call(call.peer, request)
            except UnknotError as error:
                call.answer_with(error)
        if calls and self._timer is None:
            self._time_from(now)

    def _time_from(self, now: float) -> None:
        self._timer = Timer(self._home.loop, self._ask_about_slow_calls)
        self._timer.set(now + _ASK_AFTER)

    def _ask_about_slow_calls(self, now: float) -> None:
        self._timer, own = None, self._home.node
        away = [call for call in self.calls.values() if call.request.epoch and call.peer != own]
        if away and not self._home.halted:
            self._time_from(now)
            slow = (domain_of(call.peer) for call in away if now - call.made_at >= _ASK_AFTER / 2)
            for domain in dict.fromkeys(slow):
                self._ask(domain)

    def _ask(self, domain: str) -> None:
        """Its nodes answer if they have other shares. A node reads its own in the store."""
        is_own = is_spread_node(self._home.node) and domain == self._home.name
        if (known := self._routes.known.get(domain)) and not is_own:
            self.peers.port.link.ask(domain, known.version)

    def _lose(self, call: RemoteCall, reason: str, reached: bool) -> None:
        started = call.started if reached or call.may_have_run else False
        fate = "never started:" if started is False else "may have run. If that is safe,"
        call.answer_with(
            DomainUnreachable(
                f"domain {domain_of(call.peer)} is unreachable: {reason}. {call.label} {fate} "
                "send it again when the domain is back",
                started=started,
            )
        )

    def _answered(self, sender: str, call_id: str) -> RemoteCall | None:
        """None also if the call was cancelled here, or has been failed by a release."""
        call = self.calls.get(call_id)
        if call is None or call.peer == sender:
            return call
        self._home.events.report_refused(sender, f"it answered a call that was made to {call.peer}")
        return None
