"""Joins a domain's outside waits and call-backs to its port. It owns no state."""

import contextvars
from collections.abc import Callable

from unknot.actors.border.budgets import Budgets
from unknot.actors.border.peers import Peers
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.wait import Home, Wait
from unknot.actors.outside.call_backs import CallBacks
from unknot.actors.outside.waits import OutsideWaits
from unknot.core.errors import UnknotError
from unknot.core.recovery import NodeId
from unknot.transport.workload import Dismiss, JoinChain, Joined, Joining, Leave, NotJoined


class Outside:
    def __init__(
        self,
        home: Home,
        peers: Peers,
        budgets: Budgets,
        patience: float,
        check_open: Callable[[str, Chain | None], None],
    ) -> None:
        """`patience` is how long a call-back waits for a domain that its token names."""
        self._home = home
        self._peers = peers
        self.waits = OutsideWaits(home, budgets, self._send)
        self.call_backs = CallBacks(home, budgets, self._send, patience, check_open)

    def receive(self, sender: str, message: Joining) -> None:
        match message:
            case JoinChain():
                self.waits.join(sender, message)
            case Leave():
                self.waits.leave(sender, message.id)
            case Joined() | NotJoined():
                self.call_backs.take_answer(sender, message)
            case Dismiss():
                self.call_backs.dismiss(sender, message)

    def is_engaged(self, peer: str) -> bool:
        return self.waits.has_call_backs_from(peer) or self.call_backs.has_joined(peer)

    def chains(self) -> list[Chain]:
        return [wait.chain for wait in self.waits]

    def awaited(self) -> list[tuple[NodeId, Wait]]:
        return [(call_back, wait) for wait in self.waits for call_back in wait.call_backs]

    def peer_lost(self, peer: str) -> None:
        self.waits.peer_lost(peer)
        self.call_backs.peer_lost(peer)

    def _send(self, peer: str, message: Joining) -> bool:
        home = self._home
        if home.halted:
            return False
        if peer == home.node:  # a link does not lead back to its own domain
            home.loop.call_soon(self.receive, peer, message, context=contextvars.Context())
            return True
        try:
            self._peers.port.send_work(peer, message)
        except UnknotError:
            return False
        return True
