"""Wires one domain's parts together, and attaches them to a transport. It decides nothing."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import AsyncExitStack

import anyio

from unknot.actors.admission.actor import AdmissionActor
from unknot.actors.border.access import Access
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.declared import DeclaredErrors
from unknot.actors.border.inbound import Inbound
from unknot.actors.border.intake import Intake
from unknot.actors.border.listener import Listener
from unknot.actors.border.mailbox import DomainMailbox
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.peers import Peers
from unknot.actors.border.values import Decoders
from unknot.actors.domain.background import Background
from unknot.actors.domain.closing import Closing
from unknot.actors.domain.directory import Directory
from unknot.actors.domain.events import DomainEvents, Subscribers
from unknot.actors.domain.hosting import Hosting
from unknot.actors.domain.router import Router
from unknot.actors.domain.spawner import Spawner
from unknot.actors.domain.takeover import StepAside, Takeover
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.stamps import UnixClock, random_keys
from unknot.actors.kernel.tracer import Tracing
from unknot.actors.kernel.wait import Home
from unknot.actors.outside.wiring import Outside
from unknot.actors.waits.history import History
from unknot.actors.waits.shields import is_shielded
from unknot.actors.waits.view import View
from unknot.actors.waits.watcher import Watcher
from unknot.policies.recovery.settings import DEFAULT_COORDINATOR, Recovery, check_round_trip
from unknot.transport.link import Transport
from unknot.transport.port import Port


class FederationRuntime:
    """The parts that a federation's domains share, and the domains."""

    def __init__(
        self, recovery: Recovery, transport: Transport, shutdown: float, errors: DeclaredErrors
    ) -> None:
        self.errors = errors
        self.recovery = recovery
        self.transport = transport
        self.closing = Closing(shutdown)
        self.tracing = Tracing()
        self.subscribers = Subscribers(self.tracing)
        self.scheduler = Scheduler(self.tracing, is_shielded)
        self.history = History()
        self.keys = random_keys()
        self.clock: UnixClock | None = None
        self.spawn_serials = itertools.count()
        self.domains: dict[str, DomainRuntime] = {}
        self.resources = AsyncExitStack()
        """Closed last, after every domain."""
        self.standbys: list[anyio.CancelScope] = []
        """The waits for a domain's name, which a shutdown ends."""
        self.is_standby_app = False
        """True while `unknot serve --standby` runs its app's `setup`."""
        self.has_stood_by = False
        self.app_takeover = asyncio.Lock()
        """Such an app takes one name at a time. Otherwise two standbys could each win some of its
        domains, and wait for the rest for ever."""

    def is_coordinator(self, domain: str) -> bool:
        """Whether this is the default coordinator, which any process may be hosting."""
        recovery = self.recovery
        has_default = recovery.mode == "coordinated" and recovery.coordinator is None
        return has_default and domain == DEFAULT_COORDINATOR

    def views(self) -> list[View]:
        return [domain.view for domain in self.domains.values()]


class DomainRuntime:
    watcher: Watcher

    def __init__(
        self,
        shared: FederationRuntime,
        home: Home,
        access: Access,
        on_displaced: Callable[[str], None],
    ) -> None:
        self.name, self.home = home.name, home
        self._recovery, self._transport = shared.recovery, shared.transport
        self._local_views = shared.views
        closing, scheduler = shared.closing, shared.scheduler
        self.resources = AsyncExitStack()
        """What this incarnation holds, such as its link. It is closed after the last task."""
        self.events = home.events = DomainEvents(home, shared.subscribers)
        home.clock = shared.clock = shared.clock or UnixClock(home.time())
        home.keys = shared.keys
        home.history = shared.history
        home.background = Background(home, scheduler)
        self.admission = AdmissionActor(home)
        self.directory = Directory(home, closing, self.admission.remove)
        self.spawner = Spawner(
            home, self.directory, scheduler, self.admission, closing, shared.spawn_serials
        )
        self.hosting = Hosting(home, self.directory, self.spawner, scheduler, closing)
        self.peers = Peers(shared.errors)
        self.budgets = Budgets(home, self.peers)
        decoders = self.decoders = Decoders(home)
        self.outbound = Outbound(home, self.peers, decoders, self.budgets)
        self.outside = Outside(
            home, self.peers, self.budgets, shared.recovery.timeout, closing.check_open
        )
        router = self.router = home.router = Router(
            home,
            self.directory,
            self.spawner,
            self.hosting,
            self.admission,
            self.outbound,
            self.outside.call_backs,
            closing,
            shared.tracing,
        )
        self.inbound = Inbound(home, self.peers, router, decoders, self.budgets, access)
        self.mailbox = DomainMailbox(home.name, self.inbound, self.peers)
        self.intake = Intake(home, self.peers, self.inbound, self.outbound, self.outside)
        self.listener = Listener(
            home,
            self.mailbox,
            self.inbound,
            self.outbound,
            self.intake,
            self.budgets,
            self.admission,
            self.outside,
            on_displaced,
        )
        self.view = View(home, self.listener, self.directory, shared.history, shared.recovery)
        self.intake.node = self.view.node

    async def attach(self, takeover: Takeover | None = None) -> None:
        """Begin an incarnation: now, or when `takeover` has won the name and the lease."""
        durability = self.spawner.durability
        async with AsyncExitStack() as held:
            port = self.peers.port = Port(self.listener)
            if takeover is not None:
                await port.attach(takeover, self.name)
                ownership = takeover.ownership
            elif (ownership := durability.new_ownership()) is not None:
                await ownership.acquire()
            held.push_async_callback(durability.release)
            if takeover is None:
                await port.attach(self._transport, self.name)
            if ownership is not None:
                ownership.before_renewal = StepAside(port.link, ownership.seconds).before_renewal
            held.push_async_callback(port.link.close)
            check_round_trip(self._recovery, port.link.round_trip)
            self.resources.push_async_exit(held.pop_all())
        self.resources.callback(self.budgets.close)
        self.home.begin(port.link.incarnation)
        self.watcher = Watcher(
            self.view, self._recovery, port, self.listener, self.directory.find, self._local_views
        )
        self.home.watcher = self.mailbox.recoverer = self.watcher
        self.mailbox.end_turn()  # the last incarnation may have died inside a recovery
        durability.start()
