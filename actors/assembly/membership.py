"""A node's place in a spread domain. It owns the node's state, and keeps its partitions in step.

The store holds the shares, and changes them only from one version to the next. One loop reads
them, takes what has been given to this node, and writes the next version when it has something to
say: that it has joined or is leaving, that it has emptied some partitions, or that a node has
lapsed.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import anyio
from msgspec import msgpack

from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime
from unknot.actors.assembly.vacating import vacate
from unknot.actors.kernel.placement import SERVING, Partition
from unknot.core.errors import StoreError
from unknot.core.shares import MAX_NODES, Member, NodeState, Shares
from unknot.policies.sharing import next_shares, surplus
from unknot.storage.rows import Lease
from unknot.storage.store import LEASE_SECONDS, LeaseLost
from unknot.transport.inprocess import InProcessTransport
from unknot.transport.standby import HandoverLink, StandbyTransport

LOOK_SECONDS: Final = 0.25
_CUT_OFF_SECONDS: Final = 1.0
"""A node that has had no link for this long gives its partitions to those that have one."""
_STORE_PATIENCE: Final = 5.0
"""How long a leaving node waits for the store, beyond the time that its actors may take."""

_decode: Final = msgpack.Decoder(Shares).decode


class Lapses:
    """Finds the leases that have run out, by this process's own clock.

    A lease is not renewed while the store is down either. So after a break in the readings, each
    holder has a whole lease in which to renew.
    """

    def __init__(self, time: Callable[[], float]) -> None:
        self._time = time
        self._read_at = -math.inf
        self._seen: dict[str, tuple[float, float]] = {}
        """Each lease's `expires`, and since when it has had that."""

    def read(self, rows: list[Lease]) -> None:
        now = self._time()
        seen = self._seen if now - self._read_at < LEASE_SECONDS / 3 else {}
        self._read_at, self._seen = now, {}
        for row in rows:
            expires, since = seen.get(row.domain, (None, now))
            self._seen[row.domain] = row.expires, since if expires == row.expires else now

    def has_lapsed(self, name: str, seconds: float) -> bool:
        expires, since = self._seen.get(name, (0.0, 0.0))
        return not expires or self._read_at - since > seconds


class Membership:
    def __init__(self, shared: FederationRuntime, runtime: DomainRuntime) -> None:
        self._shared = shared
        self._runtime = runtime
        self._home = runtime.home
        self._placement = runtime.placement
        self._writer = runtime.storage.writer
        self._lease = self._writer.lease
        self._store = self._writer.store
        self._lapses = Lapses(self._home.time)
        self._is_leaving = False
        self._connected_at = self._home.time()
        self._emptied: set[Partition] = set()
        self._woken = asyncio.Event()
        self._looked = asyncio.Event()
        runtime.intake.on_behind = self.wake

    async def join(self) -> None:
        """Become a member, and take the partitions that have no owner. Raises `StoreError`."""
        first: dict[str, float] = {}
        self._placement.start_again()
        self._runtime.residents.clear()
        while True:
            row, shares, nodes = await self._read()
            lapsed = self._lapsed(shares, nodes)
            rivals = [each for each in nodes if each not in lapsed and self._is_away(each, shares)]
            if not row.shares and not self._lapses.has_lapsed(row.domain, LEASE_SECONDS):
                rivals.append(row)
            for rival in rivals:
                if first.setdefault(rival.domain, rival.expires) != rival.expires:
                    raise self._owned_by(rival)
            if len(shares.members) - len(lapsed) >= MAX_NODES:
                raise StoreError(f"domain {row.domain} has {MAX_NODES} nodes, which is the limit")
            if rivals:
                await asyncio.sleep(LOOK_SECONDS)
            # What it has under its own name is from an incarnation that has ended.
            elif await self._write(row, shares, lapsed, shares.share_of(self._home.node)):
                break
        self._shared.scheduler.start_background(self._home, self._home.name, "shares", self._run)

    def wake(self) -> None:
        self._woken.set()

    async def until_dealt(self) -> None:
        """Return when the store has been told that the node is ready."""
        with anyio.move_on_after(_STORE_PATIENCE):
            while self._own().state == "joining" and self._lease.lost is None:
                await self._look_again()

    async def leave(self) -> None:
        """Give every partition away, for as long as there is a node to take them."""
        self._is_leaving = True
        with anyio.move_on_after(3 * self._shared.closing.seconds + _STORE_PATIENCE):
            while self._lease.lost is None and not self._has_left():
                await self._look_again()

    def _has_left(self) -> bool:
        is_moving = any(each.phase is not SERVING for each in self._placement.owned.values())
        if self._own().state != "leaving":
            return False
        return self._placement.is_in_setup or not (is_moving or self._surplus())

    async def _look_again(self) -> None:
        looked = self._looked
        self.wake()
        await looked.wait()
        await asyncio.sleep(LOOK_SECONDS / 25)

    async def _run(self) -> None:
        pause = LOOK_SECONDS if self._store.is_shared else math.inf
        while self._lease.lost is None:
            self._woken.clear()
            with suppress(StoreError):  # the domain reports the outage
                await self._look()
            self._runtime.intake.review()
            self._looked.set()
            self._looked = asyncio.Event()
            with anyio.move_on_after(pause):
                await self._woken.wait()

    async def _look(self) -> None:
        row, shares, nodes = await self._read()
        if self._home.node not in shares.nodes():
            gone = f"other processes have taken this node's share of domain {row.domain}"
            self._lease.lose(LeaseLost(gone))
            return
        self._adopt(row, shares)
        if self._shared.closing.begun:
            return
        lapsed = self._lapsed(shares, nodes) if self._state() != "leaving" else []
        if given := [each.number for each in self._emptied]:
            await self._writer.settle()
        has_news = given or lapsed or self._own().state != self._state()
        if has_news and not await self._write(row, shares, lapsed, given):
            self.wake()
        else:
            self._give_surplus()

    async def _read(self) -> tuple[Lease, Shares, list[Lease]]:
        domain = self._home.name
        self._lapses.read(rows := await self._store.leases(domain))
        row = next((each for each in rows if each.domain == domain), Lease(domain, 0, "", 0.0))
        shares = self._placement.shares
        if not row.shares:
            shares = Shares(row.epoch)
        elif shares.version != row.epoch:
            shares = _decode(row.shares)
        return row, shares, [each for each in rows if each is not row]

    def _lapsed(self, shares: Shares, nodes: list[Lease]) -> list[Lease]:
        """A lease with no member is that of a process which is about to join, or died first."""
        leases = {each.node: Lease(each.node, 0, "", 0.0) for each in shares.members}
        leases |= {each.domain: each for each in nodes}
        seconds = {each.node: each.lease_seconds for each in shares.members}
        return [
            lease
            for node, lease in leases.items()
            if node != self._home.node
            and self._lapses.has_lapsed(node, seconds.get(node, LEASE_SECONDS))
        ]

    async def _write(
        self, row: Lease, shares: Shares, lapsed: list[Lease], given: list[int]
    ) -> bool:
        member = Member(self._home.node, self._state(), self._lease.seconds)
        after = next_shares(shares, member, {each.domain for each in lapsed}, given)
        clock = max(self._lease.clock.now(), *(each.clock for each in (row, *lapsed)))
        row = Lease(row.domain, after.version, "its nodes", math.inf, clock, msgpack.encode(after))
        if is_written := await self._store.reshare(row, lapsed):
            self._adopt(row, after)
            self._runtime.intake.tell(after.nodes())
        return is_written

    def _adopt(self, row: Lease, shares: Shares) -> None:
        runtime, placement = self._runtime, self._placement
        if shares.version == placement.shares.version:
            return
        left, arrived = placement.update(shares)
        self._emptied.difference_update(left)
        if arrived:
            self._lease.clock.catch_up(row.clock)
            runtime.residents.start_in(arrived)
            runtime.storage.on_partitions_arrived(arrived)
        runtime.intake.on_shares(left)

    def _give_surplus(self) -> None:
        owned = self._placement.owned.values()
        staying = [each for each in owned if each.phase is SERVING]
        count = self._surplus() - (len(owned) - len(staying))
        if count > 0 and staying:
            work = vacate(
                self._shared, self._runtime, staying[-count:], self._on_emptied, self._is_given_up
            )
            self._shared.scheduler.start_background(self._home, self._home.name, "move", work)

    def _on_emptied(self, partition: Partition) -> None:
        self._emptied.add(partition)
        self.wake()

    def _is_given_up(self) -> bool:
        """Whether it has had no link for so long that its callers have failed their calls."""
        transport, silence = self._shared.transport, self._home.time() - self._connected_at
        is_long = isinstance(transport, StandbyTransport) and silence > transport.dead_after
        return is_long and not self._runtime.intake.is_connected()

    def _surplus(self) -> int:
        return surplus(self._placement.shares, self._home.node)

    def _own(self) -> Member:
        return next(each for each in self._placement.shares.members if each.node == self._home.node)

    def _state(self) -> NodeState:
        now = self._home.time()
        if self._runtime.intake.is_connected():
            self._connected_at = now
        if self._is_leaving or now - self._connected_at > _CUT_OFF_SECONDS:
            return "leaving"
        return "joining" if self._placement.is_in_setup else "ready"

    def _is_away(self, node: Lease, shares: Shares) -> bool:
        """Whether calls could not pass between that node and this one."""
        transport, link = self._shared.transport, self._runtime.peers.port.link
        if isinstance(transport, InProcessTransport):
            return not transport.has(node.domain)
        is_ready = any(
            each.node == node.domain and each.state == "ready" for each in shares.members
        )
        return is_ready and isinstance(link, HandoverLink) and not link.has_heard_nodes()

    def _owned_by(self, rival: Lease) -> StoreError:
        if rival.domain == self._home.name:
            remedy = "which does not spread it: stop that process first"
        elif isinstance(self._shared.transport, InProcessTransport):
            remedy = "and nodes need NATS to reach each other: give each a NatsTransport"
        else:
            remedy = "which does not answer: give all the nodes the same NATS servers and prefix"
        where = f"{rival.holder} in {self._store.name}"
        return StoreError(f"domain {self._home.name} is owned by {where}, {remedy}")
