"""The start of a domain: it takes its name, now or as a standby, and runs its `setup`.

A domain is in the federation's table from when it has its name. A start that fails or is cancelled
leaves nothing behind, and frees the name.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import anyio

from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime
from unknot.actors.assembly.shutdown import discard
from unknot.actors.domain.takeover import Takeover
from unknot.core.errors import UnknotError
from unknot.core.events import DomainStandby
from unknot.core.log import log
from unknot.transport.standby import StandbyTransport

_RETRY_SECONDS = 1.0


async def start(
    shared: FederationRuntime,
    runtime: DomainRuntime,
    *,
    standby: bool,
    setup: Callable[[], Awaitable[object]] | None = None,
) -> None:
    if setup is not None and not runtime.intake.is_holding():
        runtime.intake.hold_for_setup(exempt=())
    try:
        if standby:
            await _take_over(shared, runtime)
        else:
            await runtime.attach()
        if shared.closing.begun:
            raise RuntimeError(f"the federation was left while domain {runtime.name} was starting")
        shared.domains[runtime.name] = runtime
        if setup is not None:
            await setup()
            if not shared.is_standby_app:
                runtime.intake.open()
    except BaseException:
        # Once the shutdown has begun, it ends the domains that are in the table.
        if not (runtime.home.halted or (shared.closing.begun and _is_listed(shared, runtime))):
            await discard(shared, runtime)
        raise


@contextmanager
def standby_app(shared: FederationRuntime) -> Iterator[None]:
    """Each domain that the block starts is a standby, and takes calls once the block has ended."""
    shared.is_standby_app = True
    try:
        yield
    finally:
        shared.is_standby_app = False
    for runtime in list(shared.domains.values()):
        runtime.intake.open()


async def offer_coordinator(
    shared: FederationRuntime, make: Callable[[Callable[[str], None]], DomainRuntime]
) -> None:
    """Host the default coordinator, or stand by for it. `make` takes its `on_displaced`."""
    displaced = asyncio.Event()

    def on_displaced(reason: str) -> None:
        log.info("%s", reason)
        displaced.set()

    async def keep_offering(runtime: DomainRuntime) -> None:
        while True:
            if _is_listed(shared, runtime):
                await displaced.wait()
                await discard(shared, runtime)
                displaced.clear()
            try:
                await start(shared, runtime := make(on_displaced), standby=True)
            except (UnknotError, ValueError):  # the process's own domains report the outage
                await asyncio.sleep(_RETRY_SECONDS)

    async def until_closing() -> None:
        with suppress(RuntimeError), _cancelled_by_shutdown(shared):
            await keep_offering(first)

    with suppress(ValueError):  # another process got there first
        await start(shared, first := make(on_displaced), standby=False)
    if isinstance(shared.transport, StandbyTransport):
        task = asyncio.create_task(until_closing(), context=contextvars.Context())
        shared.resources.push_async_callback(asyncio.wait, [task])


async def _take_over(shared: FederationRuntime, runtime: DomainRuntime) -> None:
    def announce() -> None:
        if not shared.is_coordinator(runtime.name):
            shared.has_stood_by = True
            event = DomainStandby(time=runtime.home.time(), domain=runtime.name)
            shared.subscribers.publish(event, None)

    new_lease = runtime.storage.new_lease
    in_app = shared.is_standby_app and not shared.is_coordinator(runtime.name)
    with _cancelled_by_shutdown(shared):
        async with (
            shared.app_takeover if in_app else nullcontext(),
            Takeover(shared.transport, runtime.name, new_lease, announce) as takeover,
        ):
            if in_app and shared.has_stood_by:
                takeover.suspect_holder()  # it held the app's earlier domain too
            await runtime.attach(takeover)


@contextmanager
def _cancelled_by_shutdown(shared: FederationRuntime) -> Iterator[None]:
    with anyio.CancelScope() as scope:
        if shared.closing.begun:
            scope.cancel()
        shared.standbys.append(scope)
        try:
            yield
        finally:
            shared.standbys.remove(scope)


def _is_listed(shared: FederationRuntime, runtime: DomainRuntime) -> bool:
    return shared.domains.get(runtime.name) is runtime
