"""Waits on outside parties, and the call-backs that have joined them.

`OutsideWaits` owns a domain's live tokens. A token is live exactly while its block is open. Each
wait owns the list of its call-backs, and dismisses them all when it ends.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Final

from msgspec.structs import replace

from unknot.actors.border.budgets import Budgets
from unknot.actors.border.chains import write_chain
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.wait import Graph, Home, Wait
from unknot.core.recovery import PRESUMED, Edge, Node, NodeId
from unknot.transport.outside import OUTSIDE, Ending, new_token
from unknot.transport.workload import Dismiss, JoinChain, Joined, Joining, NotJoined

MAX_CALL_BACKS: Final = 1024
"""How many call-backs one wait may have open at once."""

Send = Callable[[str, Joining], object]


class OutsideWait(Wait):
    """One `calling_out` block. Failing or cancelling its `reply` interrupts the block."""

    home: Home
    party: str
    grace: float
    chain: Chain
    hops: int
    """The trip's own hop is counted."""
    trail: tuple[str, ...]
    token: str = ""
    call_backs: dict[NodeId, None] = {}  # noqa: RUF012 - msgspec makes one for each

    @property
    def label(self) -> str:
        return f"{OUTSIDE}/{self.party}"

    @property
    def started(self) -> None:
        """Only the party knows."""

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if side or self.owner is None or not self.is_open():
            return None
        edges = tuple(Edge(*call_back, PRESUMED) for call_back in self.call_backs)
        node = graph.node_for(key, "task", edges, self.owner, "call")
        return replace(node, address=self.label, gave_way=0, grace=self.grace)


class OutsideWaits:
    def __init__(self, home: Home, budgets: Budgets, send: Send) -> None:
        self._home = home
        self._budgets = budgets
        self._send = send
        self._by_token: dict[str, OutsideWait] = {}
        self._by_call_back: dict[NodeId, OutsideWait] = {}
        self._peers: Counter[str] = Counter()

    def __iter__(self) -> Iterator[OutsideWait]:
        return iter(self._by_token.values())

    def open(self, wait: OutsideWait) -> None:
        wait.token = new_token(self._home.node)
        self._by_token[wait.token] = wait
        wait.enlist()
        self._home.vertices.publish(wait)

    def close(self, wait: OutsideWait, ending: Ending) -> None:
        del self._by_token[wait.token]
        wait.leave()
        for peer, key in list(wait.call_backs):
            self.leave(peer, key)
            self._send(peer, Dismiss(key, ending))

    def join(self, sender: str, message: JoinChain) -> None:
        """Any domain may ask, whatever `allow` says. Only a live token tells it anything."""
        wait = next(filter(None, map(self._by_token.get, message.tokens)), None)
        call_back = (sender, message.id)
        if wait is None or not wait.is_open() or call_back in self._by_call_back:
            self._send(sender, NotJoined(message.id))
        elif len(wait.call_backs) >= MAX_CALL_BACKS:
            self._send(sender, NotJoined(message.id, is_full=True))
        else:
            wait.call_backs[call_back] = None
            self._by_call_back[call_back] = wait
            self._peers[sender] += 1
            chain = write_chain(wait.chain, self._home, self._budgets, self._home.time())
            self._send(
                sender, Joined(message.id, wait.token, wait.party, chain, wait.hops, wait.trail)
            )

    def leave(self, sender: str, key: str) -> None:
        if (wait := self._by_call_back.pop((sender, key), None)) is not None:
            del wait.call_backs[sender, key]
            self._peers -= Counter([sender])

    def has_call_backs_from(self, peer: str) -> bool:
        return peer in self._peers

    def peer_lost(self, peer: str) -> None:
        for call_back in [each for each in self._by_call_back if each[0] == peer]:
            self.leave(*call_back)
