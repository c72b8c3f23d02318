"""A `Wire` over NATS. It owns a domain's two connections and the subjects that they use.

Both connections go to the same server. One that ends is opened again until the wire is closed,
and what is sent meanwhile is dropped. A packet's domain is taken from its subject alone.

A subject is `<prefix>.<to>.<from>.<lane>`, with the names of domains, so permissions and exports
need not know of nodes. A receiving node's tag follows the lane, and a sending node's tag begins the
payload. So a node's name is the word of its own domain, and no other can use it.
"""

import asyncio
import contextvars
import random
import ssl
from functools import partial
from typing import Any, NamedTuple, Protocol

import anyio

from unknot.core.address import DOMAIN_NAME, NODE_NAME, domain_of, is_spread_node
from unknot.core.backoff import backoff
from unknot.core.errors import DomainUnreachable
from unknot.core.log import log
from unknot.transport.nats.connection import Connection
from unknot.transport.nats.servers import Server
from unknot.transport.reliable.wire import Heartbeat, Lane

MIN_PAYLOAD = 1024
MAX_PACKET = 1024**2

_LANES: tuple[Lane, ...] = ("control", "work")
_FIRST_RETRY_SECONDS = 0.02
_MISSED_PINGS = 3
_TAG = len("~n123456789")


class Settings(NamedTuple):
    servers: list[Server]
    prefix: str
    tls: ssl.SSLContext | None
    heartbeat: Heartbeat
    connect_timeout: float
    tls_first: bool


class Owner(Protocol):
    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None: ...

    def on_packet_to_domain(self, sender: str, data: bytes) -> None:
        """A packet to the name that a spread domain's nodes share."""

    def on_own_name(self, data: bytes) -> None:
        """A packet from another process that uses this domain's name."""

    def on_absent(self, domain: str) -> None:
        """Nobody else listens for `domain`. It answers a packet sent with `report_absence`."""

    def on_stranger(self, sender: str) -> None:
        """A packet whose subject names no possible domain."""

    def on_forbidden(self, peer: str, subject: str) -> None:
        """The server's permissions refused a publish. Both names are in lower case."""

    def on_disconnected(self) -> None:
        """The control lane is lost. Packets may arrive again before `on_reconnected`."""

    def on_reconnected(self) -> None: ...


class NatsWire:
    def __init__(
        self, settings: Settings, domain: str, owner: Owner, lanes: tuple[Lane, ...] = _LANES
    ) -> None:
        self._owner = owner
        self._lanes = lanes
        self.round_trip = 0.0
        self.outage: str | None = None
        """Why there is no server, while there is none."""
        self.outage_began = 0.0
        """By the loop's clock."""
        self._settings = settings
        self._node, self._domain = domain, domain_of(domain)
        self._tag = domain.removeprefix(self._domain)
        self._signature = self._tag.encode()
        self._servers = list(settings.servers)
        """The one in use comes first."""
        self._sender_at = len(f"{settings.prefix}.{self._domain}.")
        self._connections: dict[Lane, Connection] = {}
        self._host: asyncio.Task[None] | None = None
        self._serving = anyio.CancelScope()

    @property
    def max_packet(self) -> int:
        """It can fall at any time: an account has its own limit, and a reload may change it."""
        limit = MAX_PACKET
        for connection in self._connections.values():
            limit = min(limit, connection.max_payload)
        return max(limit, MIN_PAYLOAD) - len(self._signature)

    async def open(self) -> None:
        """Connect, or raise `DomainUnreachable`. Either way, `close` must follow."""
        # A task group must be left by the task that entered it, and another task may close this.
        # The context is empty, since nats-py's tasks deliver calls and must inherit no turn.
        opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._host = asyncio.create_task(self._run(opened), context=contextvars.Context())
        either: list[asyncio.Future[Any]] = [opened, self._host]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            self._host.result()
        if (problem := opened.result()) is not None:
            raise DomainUnreachable(f"domain {self._domain} cannot connect to NATS at {problem}")

    def send(self, peer: str, lane: Lane, packet: bytes, *, report_absence: bool = False) -> None:
        if connection := self._connections.get(lane):
            prefix, domain = self._settings.prefix, self._domain
            to, mark, tag = peer.partition("~")
            # The server sends its "no responders" status to the reply subject, which has no room
            # for a peer's tag.
            can_report = report_absence and (peer == self._node or not (mark or to == domain))
            reply = f"{prefix}.{domain}.{to}.{lane}{self._tag}" if can_report else ""
            subject = f"{prefix}.{to}.{domain}.{lane}{mark}{tag}"
            connection.publish(subject, self._signature + packet, reply)

    def send_as_domain(self, packet: bytes, *, report_absence: bool = False) -> None:
        """From a node, to every process that uses its domain's name."""
        if connection := self._connections.get("control"):
            subject = f"{self._settings.prefix}.{self._domain}.{self._domain}.control"
            connection.publish(subject, packet, subject + self._tag if report_absence else "")

    def send_to_own_name(self, packet: bytes, *, report_absence: bool = False) -> None:
        self.send(self._node, "control", packet, report_absence=report_absence)

    async def close(self) -> None:
        """If this is cancelled, the closing still goes on to its end."""
        self._serving.cancel()
        if self._host is not None:
            await asyncio.wait([self._host])

    async def _run(self, opened: asyncio.Future[str | None]) -> None:
        """The whole life of the wire. Its task group holds each connection's writer."""
        async with anyio.create_task_group() as self._writers:
            try:
                with self._serving:
                    opened.set_result(await self._connect())
                    if opened.result() is None:
                        await self._keep_connected()
                await asyncio.gather(*(each.finish() for each in self._connections.values()))
            finally:
                await self._disconnect(*_LANES)

    def _receive(self, lane: Lane, subject: bytes, data: bytes, headers: bytes | None) -> None:
        sender, _, end = subject[self._sender_at :].decode(errors="replace").partition(".")
        is_named = DOMAIN_NAME.fullmatch(sender)
        if data.startswith(b"~"):  # no packet does
            sender, data = sender + data[:_TAG].decode(errors="replace"), data[_TAG:]
            is_named = is_named and NODE_NAME.fullmatch(sender)
        if not is_named:
            self._owner.on_stranger(sender)
        elif headers is not None and not data and headers.startswith(b"NATS/1.0 503"):
            self._owner.on_absent(self._node if sender == self._domain else sender)
        elif self._tag and end == lane:
            self._owner.on_packet_to_domain(sender, data)
        elif sender == self._node:
            self._owner.on_own_name(data)
        else:
            self._owner.on_packet(sender, lane, data)

    def _on_forbidden(self, subject: str) -> None:
        peer = subject[len(self._settings.prefix) + 1 :].partition(".")[0]
        self._owner.on_forbidden(peer, subject)

    async def _keep_connected(self) -> None:
        while True:
            ends = [connection.ended for connection in self._connections.values()]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            control = self._connections["control"]
            problem = (control if control.ended.done() else self._connections["work"]).problem
            self._report(f"{self._servers[0].url}: {problem}")
            if control.ended.done():
                self._owner.on_disconnected()
                self._servers.append(self._servers.pop(0))
                await self._disconnect(*_LANES)
            else:  # the server may cut off a flooded lane, and recovery must outlive that
                await self._disconnect("work")
            await self._reconnect()

    async def _reconnect(self) -> None:
        gap = _FIRST_RETRY_SECONDS
        while True:
            await asyncio.sleep(gap * random.uniform(0.5, 1))
            if (problem := await self._connect()) is None:
                self.outage = None
                log.warning("domain %s is back on NATS at %s", self._domain, self._servers[0].url)
                self._owner.on_reconnected()
                return
            self._report(problem)
            gap = backoff(gap, max(self._settings.heartbeat.interval / 2, _FIRST_RETRY_SECONDS))

    def _report(self, problem: str) -> None:
        if self.outage is None:
            self.outage_began = asyncio.get_running_loop().time()
        if problem != self.outage:
            self.outage = problem
            log.warning("domain %s keeps trying to reach NATS at %s", self._domain, problem)

    async def _connect(self) -> str | None:
        """Open the missing lanes on the first server that takes both. Returns what went wrong."""
        problems = []
        for _ in range(len(self._servers)):
            server = self._servers[0]
            try:
                problem = await self._open("control", server) or await self._open("work", server)
            except ValueError as error:  # the credentials file has gone bad
                problem = str(error)
            if problem is None:
                connections = self._connections.values()
                # There and back between two domains is twice there and back to the server.
                self.round_trip = 2 * min(each.round_trip for each in connections)
                return None
            problems.append(f"{server.url}: {problem}")
            await self._disconnect(*_LANES)
            self._servers.append(self._servers.pop(0))
        return "; or at ".join(problems)

    async def _open(self, lane: Lane, server: Server) -> str | None:
        if lane in self._connections or lane not in self._lanes:
            return None
        settings = self._settings
        options: dict[str, Any] = server.login.connect_options() if server.login is not None else {}
        to_domain = f"{settings.prefix}.{self._domain}.*.{lane}"
        subjects = [to_domain + self._tag]
        if lane == "control" and is_spread_node(self._node):
            subjects.append(to_domain)
        connection = Connection(partial(self._receive, lane), self._on_forbidden)
        if not await connection.open(
            server.url,
            subjects,
            settings.connect_timeout,
            name=f"unknot {self._node} {lane}",
            tls=settings.tls,
            tls_handshake_first=settings.tls_first,
            # Pings on the work lane wait behind workload, so the control lane judges the server.
            ping_interval=settings.heartbeat.interval * (1 if lane == "control" else 20),
            max_outstanding_pings=_MISSED_PINGS,
            **options,
        ):
            return connection.problem
        self._connections[lane] = connection
        self._writers.start_soon(connection.keep_writing)
        if connection.max_payload < MIN_PAYLOAD:
            return f"its max_payload is {connection.max_payload}: raise it to {MIN_PAYLOAD} or more"
        return None

    async def _disconnect(self, *lanes: Lane) -> None:
        leaving = [self._connections[lane] for lane in lanes if lane in self._connections]
        for connection in leaving:
            connection.end()
        for connection in leaving:
            await connection.close()
        for lane in lanes:
            self._connections.pop(lane, None)
