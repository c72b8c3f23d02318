"""Wires one domain's parts together, and attaches them to a transport. It decides nothing.

Each part is given only parts that were made before it. The one late step is to attach the port,
which is made early, to a link and to the listener, which is made last.
"""

import asyncio
import itertools
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Literal, Protocol

import anyio

from unknot.actors.admission.actor import AdmissionActor
from unknot.actors.assembly.followers import Followers
from unknot.actors.border.access import Access
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.declared import DeclaredErrors
from unknot.actors.border.inbound import Inbound
from unknot.actors.border.intake import Intake
from unknot.actors.border.mailbox import DomainMailbox
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.peers import Peers
from unknot.actors.border.refs import DomainRefs
from unknot.actors.border.values import Decoders
from unknot.actors.domain.closing import Closing
from unknot.actors.domain.directory import Directory
from unknot.actors.domain.hosting import Hosting
from unknot.actors.domain.listener import Listener
from unknot.actors.domain.residents import Residents
from unknot.actors.domain.router import Router
from unknot.actors.domain.spawner import Spawner
from unknot.actors.domain.subscribers import Subscribers
from unknot.actors.domain.watcher import Watcher
from unknot.actors.durable.delivery import Delivery
from unknot.actors.durable.storage import DomainStorage
from unknot.actors.kernel.baggage import Carry
from unknot.actors.kernel.placement import Placement
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.stamps import UnixClock, random_keys
from unknot.actors.kernel.tracer import Tracing
from unknot.actors.kernel.wait import Home, Site, Wait
from unknot.actors.outside.wiring import Outside
from unknot.actors.waits.shields import is_shielded
from unknot.actors.waits.view import View
from unknot.core.address import Role, domain_of, node_name
from unknot.policies.recovery.settings import DEFAULT_COORDINATOR, Recovery, check_round_trip
from unknot.storage.lease import NodeLease
from unknot.storage.store import Store
from unknot.transport.link import Transport
from unknot.transport.standby import Title


class Token:
    """Stands for one federation in its domains' homes, and keeps none of its parts alive."""

    def __init__(self, federation: object) -> None:
        self.federation = weakref.ref(federation)
        """For a bridge, which is given only a ref and must make a domain for each caller."""


class NodeMembership(Protocol):
    """A node's place in a spread domain, which is made once the node is attached."""

    def wake(self) -> None: ...

    async def until_dealt(self) -> None: ...

    async def leave(self) -> None: ...


class FederationRuntime:
    """The parts that a federation's domains share, and the domains."""

    def __init__(
        self,
        token: Token,
        recovery: Recovery,
        transport: Transport,
        shutdown: float,
        errors: DeclaredErrors,
        carry: Carry,
    ) -> None:
        self.token = token
        self.carry = carry
        self.errors = errors
        self.recovery = recovery
        self.transport = transport
        self.closing = Closing(shutdown)
        self.tracing = Tracing()
        self.subscribers = Subscribers(self.tracing)
        self.scheduler = Scheduler(self.tracing, is_shielded)
        self.keys = random_keys()
        self._clock: UnixClock | None = None
        self.spawn_serials = itertools.count()
        self.domains: dict[str, DomainRuntime] = {}
        self.views: dict[View, None] = {}
        """Of the domains that are attached."""
        self.resources = AsyncExitStack()
        """Closed last, after every domain."""
        self.standbys: list[anyio.CancelScope] = []
        """The waits for a domain's name, which a shutdown ends."""
        self.followers = Followers(transport)
        self.app_mode: Literal["standby", "spread"] | None = None
        """Set while `unknot serve` runs its app's `setup` with the option of that name."""
        self.has_stood_by = False
        self.app_takeover = asyncio.Lock()
        """Such an app takes one name at a time. Otherwise two standbys could each win some of its
        domains, and wait for the rest for ever."""

    def is_coordinator(self, domain: str) -> bool:
        """Whether this is the default coordinator, which any process may be hosting."""
        recovery = self.recovery
        has_default = recovery.mode == "coordinated" and recovery.coordinator is None
        return has_default and domain == DEFAULT_COORDINATOR

    def new_home(self, domain: str, role: Role) -> Home:
        name = domain if role == "sole" else node_name(domain, role, next(self.keys))
        self._clock = self._clock or UnixClock(asyncio.get_running_loop().time())
        publish, recorder = self.subscribers.publish, self.scheduler.recorder
        return Home(name, self.token, self.keys, self._clock, self.carry, publish, recorder)


class DomainRuntime:
    """A node: one domain's part in this process."""

    def __init__(
        self,
        shared: FederationRuntime,
        access: Access,
        role: Role,
        store: Store | None,
        on_displaced: Callable[[str], None],
        make_public: Callable[["DomainRuntime"], object],
    ) -> None:
        home = self.home = shared.new_home(access.domain, role)
        self.name = home.name
        self.listed_as = home.node if role == "client" else home.name
        """Its key in the federation's table. Many clients may have one name."""
        self.membership: NodeMembership | None = None
        self._recovery, self._transport = shared.recovery, shared.transport
        self._local_views = shared.views
        closing, scheduler, recovery = shared.closing, shared.scheduler, shared.recovery
        self.resources = AsyncExitStack()
        """What this incarnation holds, such as its link. It is closed after the last task."""

        placement = self.placement = Placement(home.node)
        admission = self.admission = AdmissionActor(home)
        directory = self.directory = Directory(home, closing, admission.remove)
        spawner = self.spawner = Spawner(
            home, directory, scheduler, admission, closing, shared.spawn_serials
        )
        hosting = self.hosting = Hosting(home, directory, spawner, scheduler, closing)

        self.residents = Residents(home, placement, directory, spawner, scheduler)

        peers = self.peers = Peers(shared.errors)
        budgets = self.budgets = Budgets(home, peers)
        decoders = Decoders(home)
        outbound = self.outbound = Outbound(home, peers, decoders, budgets)
        outside = self.outside = Outside(home, peers, budgets, recovery.timeout, closing.check_open)
        router = self.router = Router(
            home,
            placement,
            directory,
            spawner,
            hosting,
            admission,
            outbound,
            outside.call_backs,
            closing,
            shared.tracing,
            scheduler,
        )

        refs = DomainRefs(router)
        inbound = self.inbound = Inbound(home, peers, router, refs, decoders, budgets, access)
        crossing = partial(_find_crossing, inbound, outbound)
        view = self.view = View(
            home, crossing, outbound.awaited, directory.completed_at, scheduler.history, recovery
        )
        mailbox = self.mailbox = DomainMailbox(home.name, inbound, peers)
        watcher = self.watcher = Watcher(
            view, recovery, peers.port, mailbox, outbound, directory.find, shared.views
        )
        self.intake = Intake(home, placement, peers, inbound, outbound, outside, watcher)
        self.listener = Listener(
            home,
            mailbox,
            self.intake,
            outbound,
            budgets,
            admission,
            outside,
            watcher,
            refs,
            on_displaced,
        )

        delivery = Delivery(home, router, refs, decoders, budgets)
        self.storage = DomainStorage(
            store,
            shared.transport,
            placement,
            home,
            scheduler,
            peers.port,
            refs,
            delivery,
            spawner,
            admission,
            on_displaced,
        )
        self.site = Site(router, watcher, make_public(self))

    async def attach(self, won: NodeLease | None = None) -> None:
        """Begin an incarnation, with a lease that it has `won` as a standby or takes now."""
        port, storage = self.peers.port, self.storage
        async with AsyncExitStack() as held:
            if (lease := won) is None and (lease := storage.new_lease()) is not None:
                await lease.acquire()
            held.push_async_callback(_shielded, storage.release)
            title = Title()
            if lease is not None:
                fellows = _Fellows(self.placement, lease) if self.placement.is_spread else None
                title = Title(lease.row.epoch, lease.row.holder, won is not None, fellows)
            await port.attach(self._transport, self.home.node, self.listener, title)
            held.push_async_callback(port.link.close)
            check_round_trip(self._recovery, port.link.round_trip)
            self.resources.push_async_exit(held.pop_all())
        self.resources.callback(self.budgets.close)
        self.resources.callback(self.outbound.close)
        self._local_views[self.view] = None
        self.resources.callback(self._local_views.pop, self.view, None)
        self.home.begin(port.link.incarnation)
        self.watcher.begin()
        self.mailbox.end_turn()  # the last incarnation may have died inside a recovery
        storage.start()


class _Fellows:
    """The nodes that a node's store knows of, for its link."""

    def __init__(self, placement: Placement, lease: NodeLease) -> None:
        self._placement, self._lease = placement, lease

    def members(self) -> list[str]:
        return self._placement.shares.nodes() if self._lease.is_certain() else []

    async def leased(self) -> list[str]:
        store = self._lease.store
        rows = await store.leases(domain_of(self._lease.domain))
        return [row.domain for row in rows if not row.shares and row.expires > store.now()]


async def _shielded(close: Callable[[], Awaitable[None]]) -> None:
    with anyio.CancelScope(shield=True):
        await close()


def _find_crossing(inbound: Inbound, outbound: Outbound, key: str, side: str) -> Wait | None:
    """A node that calls itself has both ends. The side `@` is a stream's reader."""
    if side.startswith("@") and key in outbound.calls:
        return outbound.calls[key]
    return inbound.vertex(key) or outbound.calls.get(key)
