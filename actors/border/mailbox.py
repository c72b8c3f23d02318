"""The domain actor's mailbox. Every request from another domain enters by it.

It owns the requests that have arrived and are not yet opened. They are opened in order, and at once
unless a recovery holds the domain actor's turn, which happens only in the modes that abort in band.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from unknot.actors.border.inbound import MAX_OPEN_BYTES, MAX_OPEN_CALLS, Inbound
from unknot.actors.border.peers import Peers
from unknot.core.errors import CallDenied, UnknotError
from unknot.transport.workload import Request


class Recovering(NamedTuple):
    """A step of a recovery that waits in line with the requests."""

    id: object
    run: Callable[[], None]
    takes_turn: bool = False


Message = Request | Recovering


class DomainMailbox:
    def __init__(self, name: str, inbound: Inbound, peers: Peers) -> None:
        self._name = name
        self._inbound = inbound
        self._peers = peers
        self._held = False
        # Keyed by sender and id, so that a cancel finds its call and a repeated abort merges.
        self._queue: OrderedDict[tuple[str, object], tuple[Message, int]] = OrderedDict()
        self._bytes = 0

    def put(self, sender: str, message: Message) -> None:
        if self._queue:
            self.withdraw(sender, message.id)
            if len(self._queue) >= MAX_OPEN_CALLS or self._bytes >= MAX_OPEN_BYTES:
                full = f"the mailbox of domain {self._name} is full: try again later"
                self._refuse(sender, message, CallDenied(full))
                return
        size = 0
        if type(message) is Request:
            for argument in message.args:  # for the usual one or two, `sum` takes three times this
                size += len(argument)
            if message.kwargs:
                size += sum(map(len, message.kwargs.values()))
        if self._held or self._queue:
            self._queue[sender, message.id] = (message, size)
            self._bytes += size
            self._drain()
        elif type(message) is Request:  # the usual case, which saves a call of `_open`
            self._inbound.receive(sender, message, size)
        else:
            self._open(sender, message, size)

    def ask_turn(self, take_turn: Callable[[], None]) -> None:
        """The domain's own recovery asks for a turn, which it holds until `end_turn`."""
        turn = Recovering(object(), take_turn, takes_turn=True)
        self._queue["", turn.id] = (turn, 0)
        self._drain()

    def end_turn(self) -> None:
        self._held = False
        self._drain()

    def withdraw(self, sender: str, message_id: object) -> Message | None:
        message, size = self._queue.pop((sender, message_id), (None, 0))
        self._bytes -= size
        return message

    def peer_lost(self, peer: str) -> None:
        for key in [key for key in self._queue if key[0] == peer]:
            self.withdraw(*key)

    def clear(self, error: Callable[[str], UnknotError]) -> None:
        """Refuse all that waits. `error` is given each call's label."""
        for sender, message_id in list(self._queue):
            if isinstance(message := self.withdraw(sender, message_id), Request):
                self._refuse(sender, message, error(f"{message.address}.{message.method}"))

    def _drain(self) -> None:
        while self._queue and not self._held:
            (sender, _), (message, size) = self._queue.popitem(False)
            self._bytes -= size
            self._open(sender, message, size)

    def _open(self, sender: str, message: Message, size: int) -> None:
        if isinstance(message, Request):
            self._inbound.receive(sender, message, size)
        else:
            self._held = message.takes_turn
            message.run()

    def _refuse(self, sender: str, message: Message, error: UnknotError) -> None:
        if isinstance(message, Request):
            self._peers.send_failure(sender, message.id, error)
