"""Holds the calls that come to a node while their partition is set up, or is closed for a move.

`Inbound` keeps the held calls, in their order of arrival. Each waits for its partition's `Door`,
which is a vertex of the wait graph, and waits for the work that must end first. So the detector
finds a knot through a held call like any other. In a move it lets that call in, and in `setup` one
fails.

A node of a spread domain also answers a call that was sent by older shares with the present ones,
and holds one that was sent by newer shares until it has read them.
"""

import contextvars
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import partial
from typing import Final, Protocol

from unknot.actors.border.inbound import Inbound, RemoteReply
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.peers import Peers
from unknot.actors.kernel.call import BLOCKED, PARKED, QUEUED, READY, Call
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.placement import CLOSED, GONE, SETUP, Partition, Placement
from unknot.actors.kernel.wait import Graph, Home, Wait, WaitObserver
from unknot.actors.waits.verdicts import IN_SETUP
from unknot.core.address import domain_of
from unknot.core.errors import ActorStopped, DomainUnreachable, StoreError
from unknot.core.quotas import is_reserving
from unknot.core.recovery import PRESUMED, Edge, Node, NodeId
from unknot.core.shares import partition_of
from unknot.transport.standby import HandoverLink
from unknot.transport.workload import Request

_SETUP_GRACE: Final = 1.0
"""`setup` may not be waiting for every call that is open, so each gets this long to end."""
_UNSURE_SECONDS: Final = 30.0
"""How long a call waits for the store to say whose it is."""


class Outside(Protocol):
    """A domain's waits on outside parties, and the call-backs that have joined them."""

    def chains(self) -> Iterable[Chain]: ...

    def awaited(self) -> Iterable[tuple[NodeId, Wait]]: ...


class Door:
    """What a partition's held calls wait for, as a vertex of the wait graph."""

    def __init__(self, intake: "Intake", partition: Partition) -> None:
        self.key = ""
        self.home = intake.home
        self.partition = partition
        self._intake = intake
        self._let_in_count = 0

    def let_in(self, needed: RemoteReply) -> None:
        """The sender's earlier calls to the same actor go too, so that none is overtaken."""
        self._let_in_count += 1
        for reply in self._intake.held(self) if self.partition.phase is not GONE else ():
            if (reply.peer, reply.request.address) == (needed.peer, needed.request.address):
                self._intake.inbound.let_in(reply)
            if reply is needed:
                return

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if side or self.partition.phase not in (SETUP, CLOSED):
            return None
        awaited = self._intake.delaying(self.partition)
        if self.partition.phase is CLOSED:
            return Node(key, "group", tuple(Edge(*place) for place, _ in awaited))
        edges = tuple(Edge(*at, PRESUMED) for at, wait in awaited if _may_delay_setup(wait))
        if not edges:  # or a slow `setup` would be reported as a stalled turn
            return None
        return Node(key, "task", edges, f"{self.home.name}/{IN_SETUP}", "setup", grace=_SETUP_GRACE)

    def progress(self) -> int | None:
        return self._let_in_count if self._intake.held(self) else None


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
        self.home = home
        self.inbound = inbound
        self.on_behind: Callable[[], None] = lambda: None
        """Called when another node has shown that there are newer shares."""
        self._placement = placement
        self._peers = peers
        self._outbound = outbound
        self._outside = outside
        self._watcher = watcher
        self._exempt: Container[str] = ()
        self._moving_with: Sequence[Intake] = (self,)
        self._doors: dict[Partition, Door] = {}
        self._has_unsure = False
        """Whether calls are held because the node's lease may have lapsed."""
        self._to_tell: dict[str, None] = {}
        self._abandoned: str | None = None
        inbound.use_gate(self.admit)

    def exempt_in_setup(self, domains: Container[str]) -> None:
        self._exempt = domains

    def move_with(self, intakes: Sequence["Intake"]) -> None:
        """The nodes, this one among them, whose work must end before any of them leaves."""
        self._moving_with = intakes

    def open(self) -> None:
        """The node's `setup` has returned, so the held calls go in."""
        self._placement.end_setup()
        if not self._placement.is_spread:
            self.inbound.use_gate(None)
        self._drop_doors(list(self._doors))
        self.review()

    def close(self, partitions: Collection[Partition]) -> None:
        """Hold their new calls for the next owner, and those that have not started."""
        for partition in partitions:
            partition.enter(CLOSED)
            partition.hand_back = partial(self._take_back, {partition}, unstarted=False)
        self.inbound.use_gate(self.admit)
        if partitions:
            self._take_back(set(partitions), unstarted=True)

    def admit(self, reply: RemoteReply) -> None:
        """Let in a call that has arrived, or hold it, or leave it to another node."""
        placement, request = self._placement, reply.request
        partition = placement.partition_of(request.address)
        if placement.is_spread and not self._is_ours(reply, partition):
            return
        if partition.phase not in (SETUP, CLOSED, GONE) or (
            partition.phase is SETUP
            and (reply.peer == self.home.node or domain_of(reply.peer) in self._exempt)
        ):
            self.inbound.let_in(reply)
            return
        door = self._hold(reply, partition)
        if partition.phase is CLOSED and _chain_of(request) in self._chains_away(partition):
            door.let_in(reply)
        elif partition.phase is not GONE:
            self._watcher.notice(door, True)

    def review(self) -> None:
        """Decide again about the held calls, in their order."""
        if self._has_unsure or self._doors or not self._placement.is_spread:
            self._has_unsure = False
            for reply in self.held():
                is_waiting = self._placement.partition_of(reply.request.address).phase is CLOSED
                if reply.held and not is_waiting:
                    self.admit(reply)
            waited_at = {reply.held.gate for reply in self.held() if reply.held}
            self._drop_doors([each for each, door in self._doors.items() if door not in waited_at])

    def held(self, door: Door | None = None) -> list[RemoteReply]:
        replies = self.inbound.replies()
        return [reply for reply in replies if reply.held and door in (None, reply.held.gate)]

    # A spread domain's shares.

    def on_shares(self, left: Collection[Partition]) -> None:
        """The node has read new shares, in which these partitions are no longer what they were."""
        numbers = {each.number for each in left}
        for reply in list(self.inbound.replies()) if left else ():
            if not reply.held and partition_of(reply.request.address) in numbers:
                reply.set_exception(_may_have_run(reply.request, "its actor moved"))
        self.review()
        others = (peer for peer in self.inbound.peers() if domain_of(peer) != self.home.name)
        self.tell([self.home.node, *others])
        self._send_shares()

    def on_asked(self, sender: str, version: int) -> None:
        is_behind = self._placement.is_spread and version != self._placement.shares.version
        if is_behind or self.home.node == self.home.name:
            self.tell([sender])

    def on_told(self, sender: str, version: int) -> None:
        if domain_of(sender) == self.home.name and version > self._placement.shares.version:
            self.on_behind()

    def tell(self, peers: Iterable[str]) -> None:
        """Send them the shares, once for all that asks for it in this pass of the loop."""
        if not self._to_tell:
            self.home.loop.call_soon(self._send_shares, context=contextvars.Context())
        self._to_tell.update(dict.fromkeys(peers))

    def _send_shares(self) -> None:
        peers, self._to_tell, shares = self._to_tell, {}, self._placement.shares
        for peer in peers if shares.members or not self._placement.is_spread else ():
            self._peers.send_quietly(peer, shares)

    def _is_ours(self, reply: RemoteReply, partition: Partition) -> bool:
        """If it is not, or may not be, this deals with it."""
        request, placement = reply.request, self._placement
        if self._abandoned is not None:  # only its own calls still reach it
            why = f"{request.address} was not called: {self._abandoned}"
            reply.set_exception(DomainUnreachable(why, started=False))
            return False
        epochs = placement.shares.epochs
        epoch = epochs[partition_of(request.address)] if epochs else 0
        if request.epoch < epoch:
            reply.cancel()
            self.tell([reply.peer])
            return False
        is_current = request.epoch == epoch and partition is not placement.elsewhere
        if is_current and not self._has_unsure and placement.is_certain():
            return True
        if self.home.time() - reply.arrived > _UNSURE_SECONDS:
            unknown = f"the store has not confirmed that {self.home.node} owns it"
            advice = "Check that the store works, and that all the nodes have the same one"
            reply.set_exception(
                StoreError(f"{request.address} was not called: {unknown}. {advice}")
            )
            return False
        self._has_unsure |= is_current
        if not (is_current or reply.held):
            self.on_behind()
        self._hold(reply, placement.elsewhere)
        return False

    # What a partition's door waits for.

    def delaying(self, partition: Partition) -> list[tuple[NodeId, Wait]]:
        """The calls to others, and the call-backs of outside parties, that keep it as it is."""
        if not self._placement.is_spread or partition.phase is SETUP:
            nodes = self._moving_with if partition.phase is CLOSED else (self,)
            return [each for node in nodes for each in node.awaited()]
        return [each for each in self.awaited() if self._is_from(partition, each[1])]

    def awaited(self) -> list[tuple[NodeId, Wait]]:
        calls = self._outbound.calls.values()
        return [*(((call.peer, call.key), call) for call in calls), *self._outside.awaited()]

    def chains(self) -> set[tuple[str, int]]:
        """The chains that this node waits for, in other domains or outside the federation."""
        outside = {(chain.origin, chain.id) for chain in self._outside.chains()}
        return outside | {_chain_of(call.request) for call in self._outbound.calls.values()}

    def _chains_away(self, partition: Partition) -> set[tuple[str, int]]:
        """A call of one of these is a call-back, which is let in with no search."""
        if not self._placement.is_spread:
            return set().union(*(each.chains() for each in self._moving_with))
        calls = self._outbound.calls.values()
        return {_chain_of(call.request) for call in calls if self._is_from(partition, call)}

    def _is_from(self, partition: Partition, wait: Wait) -> bool:
        """Whether a turn in the partition waits for it. Background work is cancelled instead."""
        turn = wait.owner
        return isinstance(turn, Call) and partition_of(turn.address) == partition.number

    # The node's end.

    def is_connected(self) -> bool:
        """Whether its link has a way to other processes, as far as it can tell."""
        link = self._peers.port.link
        return not isinstance(link, HandoverLink) or link.is_connected()

    def has_standby(self) -> bool:
        link = self._peers.port.link
        return isinstance(link, HandoverLink) and link.has_standby()

    def leave(self, *, to_standby: bool) -> None:
        """Answer all that is open, and tell the peers that whatever else they sent never ran."""
        is_spread = self._placement.is_spread
        for reply in list(self.inbound.replies()):
            if not reply.held:
                reply.set_exception(_may_have_run(reply.request, "its domain shut down"))
            elif to_standby or is_spread:  # its caller sends it on when the link has left
                reply.cancel()
            else:
                label = f"{reply.request.address}.{reply.request.method}"
                reply.set_exception(
                    ActorStopped(f"{label} never ran: its domain shut down. Send it again")
                )
        if isinstance(link := self._peers.port.link, HandoverLink):
            link.leave(to_standby=to_standby and self.home.node == self.home.name)

    def abandon(self, reason: str) -> None:
        self._abandoned = reason
        if isinstance(link := self._peers.port.link, HandoverLink):
            link.abandon(reason)

    def _hold(self, reply: RemoteReply, partition: Partition) -> Door:
        if (door := self._doors.get(partition)) is None:
            door = self._doors[partition] = Door(self, partition)
        if reply.held is None or reply.held.gate is not door:
            self.inbound.hold(reply, door, may_run=partition.phase is not SETUP)
        return door

    def _drop_doors(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            self._watcher.forget(self._doors.pop(partition))

    def _take_back(self, partitions: set[Partition], *, unstarted: bool) -> None:
        """Hold the calls that can go on elsewhere, less those that precede one that stays."""
        partition_at = self._placement.partition_of
        replies = {
            reply.call: reply
            for reply in self.inbound.replies()
            if reply.call is not None and partition_at(reply.request.address) in partitions
        }
        # These wait at a quota, or for runs that are suspended, and can do so at the next owner.
        parked = (call for call in replies if call.state is PARKED)
        taken = {each for each in parked if each.is_cut_off or is_reserving(each.kind, each.method)}
        for call in [each for each in replies if each in taken]:
            call.cancel()
        for mailbox in dict.fromkeys(call.mailbox for call in replies) if unstarted else ():
            ready = [call for call in mailbox.running if call.state is READY]
            stay: set[str] = set()
            # Newest first, or the room that one leaves would let a later one in.
            for call in reversed([*ready, *mailbox.waiting()]):
                if call.caller in stay or not can_be_handed_back(call):
                    stay.add(call.caller)
                else:
                    taken.add(call)
                    call.cancel()
        for again in [reply.start_over() for call, reply in replies.items() if call in taken]:
            self.admit(again)


def can_be_handed_back(call: Call) -> bool:
    """A delegation was promised, and a tell that was taken has been forgotten by its sender."""
    is_awaited = isinstance(call.reply, RemoteReply) and call.is_open()
    return is_awaited and call.terms is None and call.state in (BLOCKED, QUEUED, READY)


def _may_have_run(request: Request, why: str) -> DomainUnreachable:
    label = f"{request.address}.{request.method}"
    return DomainUnreachable(f"{label} may have run: {why} before it was answered", started=None)


def _chain_of(request: Request) -> tuple[str, int]:
    return request.chain.origin, request.chain.id


def _may_delay_setup(wait: Wait) -> bool:
    """`setup` does not wait for a timer's tick or for a background task."""
    owner = wait.owner
    if isinstance(owner, Call):
        return owner.kind != "hook" or owner.method == "on_start"
    return owner is None or owner.home is None
