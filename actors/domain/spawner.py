"""Puts new actors into a domain. It makes each mailbox, and a lifecycle for one that needs it."""

import asyncio
from collections.abc import Callable, Iterator

from msgspec import Struct

from unknot.actors.admission.actor import AdmissionActor
from unknot.actors.domain.closing import Closing
from unknot.actors.domain.directory import Directory
from unknot.actors.domain.lifecycle import Factory, Lifecycle, construct
from unknot.actors.domain.restarts import Restart
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.instance import has_hook
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Home, Site, current_activity
from unknot.core.checks import require_count, require_type
from unknot.core.errors import ActorStopped
from unknot.policies.admission.settings import Admission


class SpawnOptions(Struct, frozen=True):
    """The options of `spawn` and `host`, checked."""

    site: Site
    adopt: Callable[[Mailbox, Factory], None]
    """Gives the mailbox its transactions, if its actor is durable."""
    concurrency: int = 1
    mailbox: int = 1024
    reentrant: bool = False
    restart: Restart | None = None
    admission: Admission | None = None
    allow: frozenset[str] | None = None

    def __post_init__(self) -> None:
        require_count("concurrency", self.concurrency)
        require_count("mailbox", self.mailbox)
        require_type("reentrant", self.reentrant, bool)
        if self.restart is not None:
            require_type("restart", self.restart, Restart)
        if self.admission is not None:
            require_type("admission", self.admission, Admission)


class Spawner:
    def __init__(
        self,
        home: Home,
        directory: Directory,
        scheduler: Scheduler,
        admission: AdmissionActor,
        closing: Closing,
        serials: Iterator[int],
    ) -> None:
        self._home = home
        self._directory = directory
        self._scheduler = scheduler
        self._admission = admission
        self._closing = closing
        self._serials = serials

    def lifecycle_of(self, mailbox: Mailbox) -> Lifecycle:
        return lifecycle_if_any(mailbox) or Lifecycle(mailbox, self._directory, self._closing)

    async def spawn(
        self, address: str, factory: Factory, options: SpawnOptions, parent: Mailbox | None
    ) -> Mailbox:
        old = self._directory.find(address)
        if old is not None and (lifecycle := lifecycle_if_any(old)) and lifecycle.stopping:
            await lifecycle.stop_and_wait()  # such as a spawn that timed out, and still unwinds
        if self._home.halted or self._closing.stops_actors:
            raise ActorStopped(f"{address} cannot be spawned: its federation has shut down")
        if self._directory.find(address) is not None:
            raise ValueError(f"{address} is already running: choose another name, or stop it first")
        if parent is not None and self.lifecycle_of(parent).ended:
            raise ActorStopped(f"{address} cannot be spawned: its parent has stopped")
        mailbox = self.create(address, factory, options)
        if parent is not None:
            self.lifecycle_of(parent).adopt(self.lifecycle_of(mailbox))
        elif (starter := _starting_actor()) is not None:
            self.lifecycle_of(mailbox).stops_after = starter
        if has_hook(mailbox.actor, "on_start") or mailbox.transactions is not None:
            await self._start(self.lifecycle_of(mailbox))
        return mailbox

    def create(
        self,
        address: str,
        factory: Factory,
        options: SpawnOptions,
        supervise: Callable[[Mailbox], Lifecycle] | None = None,
    ) -> Mailbox:
        """Make the actor and its mailbox, and enter it in the directory. No hook runs yet."""
        mailbox = Mailbox(
            options.site,
            self._scheduler,
            address,
            next(self._serials),
            concurrency=options.concurrency,
            capacity=options.mailbox,
            reentrant=options.reentrant,
            allow=options.allow,
        )
        if supervise is not None:
            supervise(mailbox)
        try:
            construct(mailbox, factory)
            options.adopt(mailbox, factory)
            if options.admission is not None:
                self._admission.register(mailbox, options.admission, options.mailbox)
        except BaseException:
            self.lifecycle_of(mailbox).work.cancel()
            self._admission.remove(address)
            raise
        if options.restart is not None:
            self.lifecycle_of(mailbox).restart_with(factory, options.restart)
        self._directory.add(mailbox)
        return mailbox

    def begin(self, mailbox: Mailbox) -> "asyncio.Future[None]":
        """Begin a new actor's `on_start`, on nobody's chain. The future gives its outcome."""
        started = self._home.loop.create_future()
        self._scheduler.new_context().run(self.lifecycle_of(mailbox).start, started)
        return started

    async def _start(self, lifecycle: Lifecycle) -> None:
        started = self._home.loop.create_future()
        hook = lifecycle.start(started)
        try:
            await started
        except BaseException:
            lifecycle.stop()  # nobody gets a ref to it
            raise
        finally:
            hook.leave()


def lifecycle_if_any(mailbox: Mailbox) -> Lifecycle | None:
    supervisor = mailbox.supervisor
    return supervisor if isinstance(supervisor, Lifecycle) else None


def _starting_actor() -> Lifecycle | None:
    """The actor whose `on_start` is the current turn."""
    turn = current_activity.get()
    if isinstance(turn, Call) and isinstance(turn.mailbox, Mailbox):
        lifecycle = lifecycle_if_any(turn.mailbox)
        if lifecycle is not None and lifecycle.is_starting(turn):
            return lifecycle
    return None
