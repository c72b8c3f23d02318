"""Holds other domains' calls while their partition is being set up, or is closed for a move.

`Inbound` keeps the held calls, in their order of arrival. Each waits for the node's `Intake`, which
is a vertex of the wait graph, and waits for the work that must end first. So the detector finds a
knot through a held call like any other. In a move it lets that call in, and in `setup` one fails.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Protocol

from unknot.actors.border.inbound import Inbound, RemoteReply
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.peers import Peers
from unknot.actors.kernel.call import BLOCKED, PARKED, QUEUED, READY, Call
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.placement import CLOSED, SERVING, SETUP, Partition, Placement
from unknot.actors.kernel.wait import Graph, Home, Wait, WaitObserver
from unknot.actors.waits.verdicts import IN_SETUP
from unknot.core.errors import ActorStopped, DomainUnreachable
from unknot.core.recovery import PRESUMED, Edge, Node, NodeId
from unknot.transport.standby import HandoverLink
from unknot.transport.workload import Request

_SETUP_GRACE = 1.0
"""`setup` may not be waiting for every call that is open, so each gets this long to end."""


class Outside(Protocol):
    """A domain's waits on outside parties, and the call-backs that have joined them."""

    def chains(self) -> Iterable[Chain]: ...

    def awaited(self) -> Iterable[tuple[NodeId, Wait]]: ...


class Intake:
    def __init__(
        self,
        home: Home,
        placement: Placement,
        peers: Peers,
        inbound: Inbound,
        outbound: Outbound,
        outside: Outside,
        watcher: WaitObserver,
    ) -> None:
        self.key = ""
        self.home = home
        self._placement = placement
        self._peers = peers
        self._inbound = inbound
        self._outbound = outbound
        self._outside = outside
        self._watcher = watcher
        self._exempt: Container[str] = ()
        self._moving_with: Sequence[Intake] = ()
        self._let_in_count = 0
        inbound.use_gate(self)

    def exempt_in_setup(self, senders: Container[str]) -> None:
        self._exempt = senders

    def move_with(self, intakes: Sequence["Intake"]) -> None:
        """The nodes, this one among them, whose work must end before any of them leaves."""
        self._moving_with = intakes

    def open(self, partition: Partition) -> None:
        """Its `setup` has returned, so the held calls go in."""
        partition.enter(SERVING)
        self._inbound.use_gate(None)
        self._watcher.forget(self)
        for reply in self._held():
            self._inbound.let_in(reply)

    def close(self, partition: Partition) -> None:
        """Hold its new calls for the next owner, and those that have not started."""
        partition.enter(CLOSED)
        self._inbound.use_gate(self)
        for reply in self._take_back():
            self.hold(reply)

    # The gate of `Inbound`.

    def hold(self, reply: RemoteReply) -> None:
        """Hold a call that has just arrived, or let it in if it must run here."""
        in_setup = self._placement.partition_of(reply.request.address).phase is SETUP
        self._inbound.hold(reply, self, may_run=not in_setup)
        if in_setup and reply.peer in self._exempt:
            self._inbound.let_in(reply)
        elif not in_setup and _chain_of(reply.request) in self._chains_away():
            self.let_in(reply)
        else:
            self._watcher.notice(self, True)

    def let_in(self, needed: RemoteReply) -> None:
        """The sender's earlier calls to the same actor go too, so that none is overtaken."""
        self._let_in_count += 1
        for reply in self._held():
            if (reply.peer, reply.request.address) == (needed.peer, needed.request.address):
                self._inbound.let_in(reply)
            if reply is needed:
                return

    # Its place in the wait graph.

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if side:
            return None
        if self._moving_with:
            awaited = (place for each in self._moving_with for place, _ in each.awaited())
            return Node(key, "group", tuple(Edge(*place) for place in awaited))
        edges = tuple(Edge(*at, PRESUMED) for at, wait in self.awaited() if _may_delay_setup(wait))
        if not edges:  # or a slow `setup` would be reported as a stalled turn
            return None
        return Node(key, "task", edges, f"{self.home.name}/{IN_SETUP}", "setup", grace=_SETUP_GRACE)

    def progress(self) -> int | None:
        return self._let_in_count if any(reply.held for reply in self._inbound.replies()) else None

    def awaited(self) -> list[tuple[NodeId, Wait]]:
        """This node's calls to others, and the call-backs of its outside parties."""
        calls = self._outbound.calls.values()
        return [*(((call.peer, call.key), call) for call in calls), *self._outside.awaited()]

    def chains(self) -> set[tuple[str, int]]:
        """The chains that this node waits for, in other domains or outside the federation."""
        outside = {(chain.origin, chain.id) for chain in self._outside.chains()}
        return outside | {_chain_of(call.request) for call in self._outbound.calls.values()}

    # The node's end.

    def has_standby(self) -> bool:
        link = self._peers.port.link
        return isinstance(link, HandoverLink) and link.has_standby()

    def leave(self, *, to_standby: bool) -> None:
        """Answer all that is open, and tell the peers that whatever else they sent never ran."""
        for reply in list(self._inbound.replies()):
            label = f"{reply.request.address}.{reply.request.method}"
            if not reply.held:
                lost = f"{label} may have run: its domain shut down before it was answered"
                reply.set_exception(DomainUnreachable(lost, started=None))
            elif to_standby:  # its caller sends it there when the link has left
                reply.cancel()
            else:
                reply.set_exception(
                    ActorStopped(f"{label} never ran: its domain shut down. Send it again")
                )
        if isinstance(link := self._peers.port.link, HandoverLink):
            link.leave(to_standby=to_standby)

    def abandon(self, reason: str) -> None:
        if isinstance(link := self._peers.port.link, HandoverLink):
            link.abandon(reason)

    def _held(self) -> list[RemoteReply]:
        return [reply for reply in self._inbound.replies() if reply.held]

    def _chains_away(self) -> set[tuple[str, int]]:
        """A call of one of these is a call-back, which is let in with no search."""
        return set().union(*(each.chains() for each in self._moving_with))

    def _take_back(self) -> list[RemoteReply]:
        """Withdraw the calls that have not started, less those that precede one that stays."""
        replies = {reply.call: reply for reply in self._inbound.replies() if reply.call is not None}
        # These waited for runs that have been suspended, and will join them at the next owner.
        taken = {call for call in replies if call.state is PARKED and call.is_cut_off}
        for call in [each for each in replies if each in taken]:
            call.cancel()
        for mailbox in dict.fromkeys(call.mailbox for call in replies):
            ready = [call for call in mailbox.running if call.state is READY]
            stay: set[str] = set()
            # Newest first, or the room that one leaves would let a later one in.
            for call in reversed([*ready, *mailbox.waiting()]):
                if call.caller in stay or not can_be_handed_back(call):
                    stay.add(call.caller)
                else:
                    taken.add(call)
                    call.cancel()
        return [reply.start_over() for call, reply in replies.items() if call in taken]


def can_be_handed_back(call: Call) -> bool:
    """A delegation was promised, and a tell that was taken has been forgotten by its sender."""
    is_awaited = isinstance(call.reply, RemoteReply) and call.is_open()
    return is_awaited and call.terms is None and call.state in (BLOCKED, QUEUED, READY)


def _chain_of(request: Request) -> tuple[str, int]:
    return request.chain.origin, request.chain.id


def _may_delay_setup(wait: Wait) -> bool:
    """`setup` does not wait for a timer's tick or for a background task."""
    owner = wait.owner
    if isinstance(owner, Call):
        return owner.kind != "hook" or owner.method == "on_start"
    return owner is None or owner.home is None
