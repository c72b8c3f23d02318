"""The domains of one process, their transport, and the operator's tools."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio

from unknot.actors.api.domain import Domain
from unknot.actors.api.snapshot import Snapshot, take_snapshot
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.call import Call
from unknot.actors.core import Core
from unknot.actors.handlers import require_async
from unknot.actors.hub import Hub, log
from unknot.actors.lock import LockWait
from unknot.actors.shutdown import fail_open_calls, halt, open_calls, shut_down
from unknot.actors.verdicts import operator_error
from unknot.policies.events import Event
from unknot.policies.recovery.settings import DEFAULT_COORDINATOR, Recovery
from unknot.transport.address import check_domain_name
from unknot.transport.checks import require_positive, require_type
from unknot.transport.inprocess import InProcessTransport
from unknot.transport.link import Transport

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_DEFAULT_RECOVERY = Recovery()


class Federation:
    """An async context manager that holds domains. In-process unless it is given a transport.

    Leaving it lets accepted work finish for up to `shutdown` seconds, cancels the rest, and stops
    the actors, newest first. If another process turns out to have held one of its domains' names
    first, the block is interrupted, and raises `ValueError`.
    """

    _domain_class = Domain

    def __init__(
        self,
        *,
        recovery: Recovery = _DEFAULT_RECOVERY,
        transport: Transport | None = None,
        shutdown: float = 5.0,
    ) -> None:
        require_type("recovery", recovery, Recovery)
        require_positive("shutdown", shutdown, or_zero=True)
        if transport is not None:
            require_type("transport", transport, Transport)
        self._hub = Hub(self, recovery, shutdown)
        self._transport: Transport = transport or InProcessTransport()
        self._domains: dict[str, Core] = {}
        self._entered = False
        self._host: asyncio.Task[Any] | None = None
        self._displaced: str | None = None

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Federation can be entered only once: make a new one")
        self._entered, self._host = True, asyncio.current_task()
        return self

    async def __aexit__(self, *exception: object) -> None:
        host, self._host = self._host, None
        also_cancelled = self._displaced and host is not None and host.uncancel() > 0
        # anyio cancels again at every await, which would cut the shutdown short.
        with anyio.CancelScope(shield=True):
            await shut_down(self._hub, self._cores())
        if self._displaced and not also_cancelled:
            raise ValueError(self._displaced) from None

    async def domain(self, name: str, *, allow: Iterable[str] | None = None) -> Domain:
        """Start a domain. `allow` names the other domains that may call in; None is all."""
        if not self._entered or self._hub.closing:
            raise RuntimeError("make domains inside `async with Federation() as federation:`")
        check_domain_name(name)
        if isinstance(allow, str):
            raise TypeError(f"allow takes a list of domain names: write allow=[{allow!r}]")
        if allow is not None and not isinstance(allow, Iterable):
            raise TypeError(f"allow takes a list of domain names, or None for all, not {allow!r}")
        allowed = None if allow is None else frozenset(allow)
        for caller in allowed or ():
            check_domain_name(caller)
        if name in self._domains:
            raise ValueError(f"a domain named {name!r} is already running: choose another name")
        recovery = self._hub.recovery
        hosts_coordinator = recovery.mode == "coordinated" and recovery.coordinator is None
        if hosts_coordinator and not self._domains and name != DEFAULT_COORDINATOR:
            with suppress(ValueError):  # another process got there first, and will serve
                await self._start_domain(DEFAULT_COORDINATOR, frozenset())
        domain = await self._start_domain(name, allowed)
        self._domains[name].when_displaced = self._interrupt
        return domain

    async def _start_domain(self, name: str, allow: frozenset[str] | None) -> Domain:
        core = Core(self._hub, name, allow)
        domain = self._domain_class(core)
        await core.attach(self._transport)
        if self._hub.closing:
            await halt([core])
            raise RuntimeError(f"the federation was left while domain {name} was starting")
        self._domains[name] = core
        self._hub.local_domains.add(name)
        return domain

    def _interrupt(self, reason: str) -> None:
        """A process that only serves makes no call that could fail, and would run on unheard."""
        log.error("%s", reason)
        if self._host is not None and self._displaced is None:
            self._displaced = reason
            self._host.cancel()

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback(event)` on the loop for each event. Returns what unsubscribes it."""
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError("subscribe takes a plain function, such as queue.put_nowait")
        subscribers, token = self._hub.subscribers, object()
        subscribers[token] = callback

        def unsubscribe() -> None:
            subscribers.pop(token, None)

        return unsubscribe

    def snapshot(self) -> Snapshot:
        """The waits, recoveries and counters of this process's domains."""
        return take_snapshot(self._cores())

    async def abort(self, call_id: str) -> bool:
        """Fail one call of `snapshot().waits` with `DeadlockError`. False if it is not open."""
        require_type("call_id", call_id, str)
        found = [domain.view.find(call_id) for domain in self._cores()]
        # The callee's side knows whether the call has started.
        for wait in sorted(found, key=lambda wait: isinstance(wait, RemoteCall)):
            if isinstance(wait, Call | RemoteCall) and wait.is_open():
                wait.fail(operator_error(wait.label, "abort", wait.started))
            elif isinstance(wait, LockWait) and wait.is_open():
                wait.fail(operator_error("the wait for the lock", "abort", started=False))
            else:
                continue
            await asyncio.sleep(0)
            return True
        return False

    async def drain(self) -> None:
        """Fail every open call with `DeadlockError`, abandon every recovery, and carry on."""
        domains = self._cores()
        # Hooks and ticks are not cancelled, so what they wait for must fail instead.
        hooks = [call for call in open_calls(domains) if call.kind == "hook"]
        waits = (wait for hook in hooks if isinstance(hook, Call) for wait in hook.waits or ())
        hook_lock_waits = [wait for wait in waits if isinstance(wait, LockWait)]
        fail_open_calls(
            domains, lambda call: operator_error(call.label, "drain", call.started), hooks=False
        )
        for wait in hook_lock_waits:
            wait.deliver(operator_error("the wait for the lock", "drain", started=False))
        for domain in domains:
            domain.mailbox.clear(lambda label: operator_error(label, "drain", started=False))
            domain.watcher.reset()
        await asyncio.sleep(0)

    def _cores(self) -> list[Core]:
        return list(self._domains.values())


def run(main: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts) -> T:
    """Run `await main(*args)` on a new event loop: uvloop, except on Windows."""
    require_async("run", main)
    if sys.platform == "win32":
        return asyncio.run(main(*args))
    import uvloop

    return uvloop.run(main(*args))
