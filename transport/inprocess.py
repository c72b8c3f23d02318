"""The default transport: domains on one event loop, sharing nothing but messages.

The transport owns the table of links, and each link owns what has been sent to its domain. Work
from one sender is delivered in order, and control frames go before queued work. If no work is
queued, a request or a reply is delivered at once. That happens in an empty context, so the receiver
sees none of the sender's context variables.
"""

import asyncio
import contextvars
import itertools
from collections import deque
from collections.abc import Hashable

from unknot.core.address import domain_of, is_spread_node
from unknot.core.errors import ActorNotFound
from unknot.transport.link import MAX_CONTROL_BACKLOG, Receiver
from unknot.transport.workload import Reply, Request


class InProcessTransport:
    def __init__(self) -> None:
        self._links: dict[str, InProcessLink] = {}
        self._incarnations = itertools.count(1)

    def has(self, node: str) -> bool:
        return node in self._links

    async def attach(self, domain: str, receiver: Receiver) -> "InProcessLink":
        if domain in self._links:
            raise ValueError(f"a domain named {domain!r} is already running: choose another name")
        link = InProcessLink(self._links, domain, str(next(self._incarnations)), receiver)
        self._links[domain] = link
        return link


class InProcessLink:
    round_trip = 0.0

    def __init__(
        self, links: dict[str, "InProcessLink"], domain: str, incarnation: str, receiver: Receiver
    ) -> None:
        self.incarnation = incarnation
        self._links = links
        self._domain = domain
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        # Emptied at every pass of the loop, and fed only by calls that their callers hold open.
        self._work: deque[tuple[str, int, bytes | Request | Reply]] = deque()
        self._control: dict[tuple[str, Hashable], bytes] = {}
        self._scheduled = False

    def send_work(self, peer: str, frame: bytes) -> None:
        self.hand_over(peer, 0, frame)

    def hand_over(self, peer: str, time: int, message: bytes | Request | Reply) -> None:
        """A request or a reply holds its values encoded already. A frame would add a quarter."""
        link = self._links.get(peer)
        if link is None:
            if self._nodes_of(peer):
                self.ask(peer, 0)
                return
            known = ", ".join(map(domain_of, itertools.islice(self._links, 10)))
            raise ActorNotFound(f"there is no domain named {peer!r}; the domains are: {known}")
        link.accept_work(self._domain, time, message)

    def send_control(self, peer: str, frame: bytes, topic: Hashable) -> None:
        if (link := self._links.get(peer)) is not None:
            link.accept_control(self._domain, frame, topic)

    def ask(self, domain: str, version: int) -> None:
        for link in self._nodes_of(domain):
            self._loop.call_soon(link.accept_question, self._domain, version, context=self._context)

    def lose(self, peer: str, reason: str) -> None:
        if peer not in self._links:  # one that was here has been reported already
            self._receiver.on_peer_lost(peer, reason, reached=False)

    async def close(self) -> None:
        if self._links.pop(self._domain, None) is not None:
            for link in list(self._links.values()):
                link.on_peer_closed(self._domain)

    def accept_work(self, sender: str, time: int, message: bytes | Request | Reply) -> None:
        # A tell is always queued. If it were acknowledged at once, a loop of them would not yield.
        if not self._work and (
            type(message) is Reply or (type(message) is Request and message.kind != "tell")
        ):
            contextvars.Context().run(self._receiver.on_handed_over, sender, time, message)
            return
        self._work.append((sender, time, message))
        if not self._scheduled:
            self._schedule()

    def accept_control(self, sender: str, frame: bytes, topic: Hashable) -> None:
        if len(self._control) < MAX_CONTROL_BACKLOG:
            self._control[sender, topic] = frame
            if not self._scheduled:
                self._schedule()

    def accept_question(self, sender: str, version: int) -> None:
        self._receiver.on_asked(sender, version)

    def _nodes_of(self, domain: str) -> list["InProcessLink"]:
        links = self._links.items()
        return [link for name, link in links if is_spread_node(name) and domain_of(name) == domain]

    def on_peer_closed(self, peer: str) -> None:
        self._deliver()
        self._receiver.on_peer_lost(peer, "it has shut down", reached=True)

    def _schedule(self) -> None:
        self._scheduled = True
        self._loop.call_soon(self._deliver, context=self._context)

    def _deliver(self) -> None:
        self._scheduled = False
        if self._control:
            control, self._control = self._control, {}
            for (sender, _), frame in control.items():
                self._receiver.on_control(sender, frame)
        work = self._work
        for _ in range(len(work)):
            sender, time, message = work.popleft()
            if isinstance(message, bytes):
                self._receiver.on_work(sender, message)
            else:
                self._receiver.on_handed_over(sender, time, message)
