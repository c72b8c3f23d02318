"""The domains of one process, their transport, and the operator's tools."""

import asyncio
import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple

from unknot.actors.api.domain import Client, Domain
from unknot.actors.api.long_turns import warn_of_unended
from unknot.actors.api.meter import Meter
from unknot.actors.api.snapshot import Snapshot, take_snapshot
from unknot.actors.assembly import open_calls, startup
from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime, Token
from unknot.actors.assembly.shutdown import abandon, shut_down
from unknot.actors.border.access import Access, domain_names
from unknot.actors.border.declared import DeclaredErrors
from unknot.core.address import Role, check_domain_name
from unknot.core.checks import require_async, require_positive, require_type
from unknot.core.events import Event
from unknot.core.log import log
from unknot.policies.recovery.settings import DEFAULT_COORDINATOR, Recovery
from unknot.storage.opening import store_at
from unknot.storage.store import Store
from unknot.transport.inprocess import InProcessTransport
from unknot.transport.link import Transport

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_DEFAULT_RECOVERY = Recovery()


class Federation:
    """An async context manager that holds the domains of one process.

        async with Federation() as federation:
            alpha = await federation.domain("alpha")

    Each turn starts with a copy of the context variables as they were when the block was entered.
    Leaving the block lets accepted work finish, cancels the rest, and stops the actors, newest
    first. An actor stops before its children, and before those that its `on_start` spawned. If a
    standby is waiting, the domains go on serving until no turn is open, for at most half of
    `shutdown`. The actors then stop side by side, and calls that have not started go to it.

    Args:
        recovery: How deadlocks are found and broken.
        transport: How domains reach each other. By default they are all in this process.
        shutdown: The seconds that accepted work has to finish on leaving. Each `on_stop` has as
            long again.
        store: Where durable actors are kept: the path of a SQLite file, which is made if it is
            missing, or a `postgresql://` URL. Each domain holds a lease in it.
        errors: Exception classes that cross a border as themselves, with their plain attributes,
            and are not logged. A class stands for its subclasses. Both sides must list it.
        carry: Context variables whose text values travel with each call as baggage does, and are
            set in each turn. Between processes they are matched by name.

    Raises:
        TypeError, ValueError: A setting is of the wrong type, or out of range.
        StoreError: On entering, if the store cannot be opened.
        ValueError: From the block, which is interrupted if another process turns out to have held
            one of its domains' names first, or has taken one over.
    """

    _domain_class = Domain

    def __init__(
        self,
        *,
        recovery: Recovery = _DEFAULT_RECOVERY,
        transport: Transport | None = None,
        shutdown: float = 5.0,
        store: str | os.PathLike[str] | Store | None = None,
        errors: Iterable[type[Exception]] = (),
        carry: Iterable[ContextVar[Any]] = (),
    ) -> None:
        require_type("recovery", recovery, Recovery)
        require_positive("shutdown", shutdown, or_zero=True)
        if transport is not None:
            require_type("transport", transport, Transport)
        self.__unknot__ = FederationRuntime(
            Token(self),
            recovery,
            transport or InProcessTransport(),
            shutdown,
            DeclaredErrors(errors),
            _context_variables(carry),
        )
        self._store = None if store is None else store_at(store)
        self._meter = Meter()
        self._entered = False
        self._host: asyncio.Task[Any] | None = None
        self._displaced: str | None = None

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Federation can be entered only once: make a new one")
        if self._store is not None:
            await self._store.open()
            self.__unknot__.resources.push_async_callback(self._store.close)
        self._entered, self._host = True, asyncio.current_task()
        self.__unknot__.scheduler.open()
        self._meter.start(asyncio.get_running_loop().time())
        return self

    async def __aexit__(self, *exception: object) -> None:
        host, self._host = self._host, None
        also_cancelled = self._displaced and host is not None and host.uncancel() > 0
        await shut_down(self.__unknot__)
        if self._displaced and not also_cancelled:
            raise ValueError(self._displaced) from None

    async def domain(
        self,
        name: str,
        *,
        allow: Iterable[str] | None = None,
        admins: Iterable[str] | None = None,
        standby: bool = False,
        spread: bool = False,
        setup: Callable[[Domain], Awaitable[object]] | None = None,
    ) -> Domain:
        """Start a domain.

            async def setup(domain: Domain) -> None:
                await domain.spawn(Writer, "writer")

            beta = await federation.domain("beta", standby=True, setup=setup)

        Args:
            name: 1 to 64 ASCII letters, digits, `-` and `_`, starting with a letter or digit.
            allow: The other domains that may call in. None lets all of them.
            admins: The other domains that may `stop` its actors, whether or not they may call
                them. None lets all that may call an actor stop it.
            standby: If another process has the name, wait for as long as it takes until that one
                leaves or is lost, and then take its place and the calls that it handed back. Of
                several standbys, one wins and the others wait on. They need a store, which decides.
            spread: Be one of the domain's nodes, which share its keys equally. Every process makes
                the same call. They need a store, which decides who owns what.
            setup: An async function that is given the domain, to spawn its actors. Other domains'
                calls wait until it has returned. If it raises, the domain ends, and this raises
                the same error.

        Raises:
            ValueError: The name is malformed or already running, or an option lacks its store.
            StoreError: Another process owns the domain in the store, or the store does not work.
            DomainUnreachable: The transport cannot reach its server.
            RecoveryInterlockError: The recovery timeout is too short for the transport.
            RuntimeError: The federation has not been entered, or has been left.
        """
        runtime = self.__unknot__
        self._check_may_start(name)
        access = Access(name, domain_names("allow", allow), domain_names("admins", admins))
        if name in runtime.domains:
            raise ValueError(f"a domain named {name!r} is already running: choose another name")
        require_type("standby", standby, bool)
        require_type("spread", spread, bool)
        spread = spread or runtime.app_mode == "spread"
        standby = standby or runtime.app_mode == "standby"
        if spread:
            self._check_may_spread(name, standby)
        if standby and self._store is None:
            raise ValueError(
                f"a standby for {name} needs a store that it shares with the owner, or both could "
                "end as owners: write Federation(store=...), or run `unknot serve --store ...`"
            )
        if setup is not None:
            require_async("setup", setup)
        may_coordinate = runtime.is_coordinator(DEFAULT_COORDINATOR) and name != DEFAULT_COORDINATOR
        if may_coordinate and not (runtime.domains or runtime.standbys):
            closed = Access(DEFAULT_COORDINATOR, frozenset())
            await startup.offer_coordinator(
                runtime, partial(self._new_domain, closed, "sole", None)
            )
        role: Role = "spread" if spread else "sole"
        made = self._new_domain(
            access, role, self._store, lambda reason: self._interrupt(made, reason)
        )
        domain: Domain = made.site.domain
        if runtime.app_mode is not None:
            made.intake.exempt_in_setup(runtime.domains)
        await startup.start(
            runtime,
            made,
            standby=standby,
            setup=None if setup is None else partial(setup, domain),
        )
        return domain

    async def client(self, name: str) -> Client:
        """Call as `name`, and host nothing. Any number of processes may use one name at once.

            web = await federation.client("web")
            await web.ref(Conversation, "shop/chat/ann").say("hello")

        Args:
            name: As for a domain. It is what callees see, and list in `allow`.

        Raises:
            ValueError: The name is malformed.
            DomainUnreachable: The transport cannot reach its server.
            RuntimeError: The federation has not been entered, or has been left.
        """
        self._check_may_start(name)
        access = Access(name, frozenset())
        made = self._new_domain(access, "client", None, lambda why: self._interrupt(made, why))
        await startup.start(self.__unknot__, made, standby=False)
        return Client(made)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback(event)` for each event of this process's domains.

        Args:
            callback: A plain function, such as `queue.put_nowait`. It runs on the event loop, so
                it must not block. An exception from it is logged.

        Returns:
            The function that unsubscribes it.

        Raises:
            TypeError: `callback` is not a plain function.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError("subscribe takes a plain function, such as queue.put_nowait")
        return self.__unknot__.subscribers.add(callback)

    def snapshot(self) -> Snapshot:
        """The waits, actors, stuck turns and counters of this process's domains, right now."""
        return take_snapshot(self._running(), self._meter)

    async def abort(self, call_id: str) -> bool:
        """Fail one call with `DeadlockError`, and cancel its turn if that has started.

        A turn that has not ended 2 s later is logged, and is in `snapshot().stuck`. Aborting it
        again then interrupts its clean-up.

        Args:
            call_id: From `snapshot().waits` or `snapshot().stuck`.

        Returns:
            False if the call is not open, even if its turn still runs.
        """
        require_type("call_id", call_id, str)
        aborted = open_calls.abort(self._running(), call_id)
        await self._watch_turns_end(call_id)
        return aborted

    async def drain(self) -> None:
        """Fail every open call with `DeadlockError`, abandon every recovery, and carry on.

        Hooks and ticks run on, but the calls and locks that they wait for fail. A turn that
        has not ended 2 s later is logged, and is in `snapshot().stuck`.
        """
        open_calls.drain(self._running())
        await self._watch_turns_end(None)

    async def _watch_turns_end(self, call_id: str | None) -> None:
        await asyncio.sleep(0)
        if turns := list(open_calls.aborted_turns(self._running(), call_id)):
            asyncio.get_running_loop().call_later(
                open_calls.SECONDS_TO_END, warn_of_unended, turns, context=Context()
            )

    def _running(self) -> list[DomainRuntime]:
        return list(self.__unknot__.domains.values())

    def _check_may_start(self, name: str) -> None:
        if not self._entered or self.__unknot__.closing.begun:
            raise RuntimeError("make domains inside `async with Federation() as federation:`")
        check_domain_name(name)

    def _check_may_spread(self, name: str, standby: bool) -> None:
        if self._store is None:
            raise ValueError(
                f"the nodes of {name} need a store that they share, which says who owns each key: "
                "write Federation(store=...), or run `unknot serve --store ...`"
            )
        if standby:
            raise ValueError(f"the nodes of {name} stand by for each other: leave out `standby`")
        if name == self.__unknot__.recovery.coordinator:
            raise ValueError(f"{name} is the coordinator of recovery, so it cannot be spread")

    def _new_domain(
        self, access: Access, role: Role, store: Store | None, on_displaced: Callable[[str], None]
    ) -> DomainRuntime:
        return DomainRuntime(self.__unknot__, access, role, store, on_displaced, self._domain_class)

    def _interrupt(self, displaced: DomainRuntime, reason: str) -> None:
        """A process that only serves makes no call that could fail, and would never find out."""
        log.error("%s", reason)
        abandon(displaced, reason)
        if self._displaced is None:
            self._displaced = reason
            if self._host is not None:  # otherwise the shutdown has begun, and raises at its end
                self._host.cancel()


def _context_variables(carry: Iterable[ContextVar[Any]]) -> tuple[ContextVar[Any], ...]:
    variables = tuple(dict.fromkeys(carry)) if isinstance(carry, Iterable) else None
    if variables is None or not all(isinstance(each, ContextVar) for each in variables):
        raise TypeError(f"carry takes a list of ContextVar objects, not {carry!r}")
    if len({each.name for each in variables}) < len(variables):
        raise ValueError("the variables in carry are matched by name, so each needs its own")
    return variables


def run(main: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts) -> T:
    """Run `await main(*args)` on a new event loop, and return its result.

    The loop is uvloop, except on Windows. A `Federation` also works in any running asyncio loop.

    Raises:
        TypeError: `main` is not an `async def` function.
    """
    require_async("run", main)
    if sys.platform == "win32":
        return asyncio.run(main(*args))
    import uvloop

    return uvloop.run(main(*args))
