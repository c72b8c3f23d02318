"""The start of a domain: it takes its name, now or as a standby, and runs its `setup`.

A domain is in the federation's table from when it has its name. A start that fails or is cancelled
leaves nothing behind, and frees the name. A standby takes a name only with its lease in the store.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Literal

import anyio

from unknot.actors.assembly.membership import Membership
from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime
from unknot.actors.assembly.shutdown import discard
from unknot.core.errors import DomainUnreachable, RecoveryInterlockError, UnknotError
from unknot.core.events import DomainStandby
from unknot.core.log import log
from unknot.storage.lease import ASK_EVERY
from unknot.storage.rows import Lease
from unknot.transport.standby import Standby, StandbyTransport, stand_by

_RETRY_SECONDS = 1.0


async def start(
    shared: FederationRuntime,
    runtime: DomainRuntime,
    *,
    standby: bool,
    setup: Callable[[], Awaitable[object]] | None = None,
) -> None:
    try:
        if standby:
            await _take_over(shared, runtime)
        else:
            await attach(shared, runtime)
        if shared.closing.begun:
            raise RuntimeError(f"the federation was left while domain {runtime.name} was starting")
        shared.domains[runtime.listed_as] = runtime
        shared.followers.end(runtime.name)
        if setup is not None:
            await setup()
        if shared.app_mode is None or shared.is_coordinator(runtime.name):
            _open(shared, runtime)
            if runtime.membership is not None:
                await runtime.membership.until_dealt()
    except BaseException:
        # Once the shutdown has begun, it ends the domains that are in the table.
        if not (runtime.home.halted or (shared.closing.begun and _is_listed(shared, runtime))):
            await discard(shared, runtime)
        raise


async def attach(shared: FederationRuntime, runtime: DomainRuntime) -> None:
    """Begin an incarnation that is no standby."""
    await runtime.attach()
    if runtime.placement.is_spread:
        await (membership := Membership(shared, runtime)).join()
        runtime.membership = membership


@contextmanager
def app_mode(shared: FederationRuntime, mode: Literal["standby", "spread"]) -> Iterator[None]:
    """Each domain that the block starts has this option, and takes calls once the block ends."""
    shared.app_mode = mode
    try:
        yield
    finally:
        shared.app_mode = None
    for runtime in list(shared.domains.values()):
        _open(shared, runtime)


async def offer_coordinator(
    shared: FederationRuntime, make: Callable[[Callable[[str], None]], DomainRuntime]
) -> None:
    """Host the default coordinator, now or once its host has gone. `make` takes `on_displaced`.

    It needs no lease. It keeps nothing, and if two meet, the later one gives way.
    """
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
                async with _standing_by(shared, runtime.name) as standby:
                    while standby.holder is not None:
                        await standby.listen(ASK_EVERY)
                    await start(shared, runtime := make(on_displaced), standby=False)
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


def _open(shared: FederationRuntime, runtime: DomainRuntime) -> None:
    if runtime.placement.is_in_setup and not shared.closing.begun:
        runtime.intake.open()
        if runtime.membership is not None:
            runtime.membership.wake()


async def _take_over(shared: FederationRuntime, runtime: DomainRuntime) -> None:
    """Wait for the domain's lease, and attach the domain with it."""
    announced = False

    async def pause() -> None:
        nonlocal announced
        if not announced:
            announced = shared.has_stood_by = True
            event = DomainStandby(time=runtime.home.time(), domain=runtime.name)
            shared.subscribers.publish(event, None)
        later = (name for name in standby.beside if name not in shared.domains)
        shared.followers.follow(name for name in later if not shared.is_coordinator(name))
        await standby.listen(ASK_EVERY)

    def is_fit(row: Lease) -> bool:
        """A holder with no store, or with another, would not stop for this one's lease."""
        return standby.is_connected() and standby.holder in (None, row.holder)

    with _cancelled_by_shutdown(shared):
        async with (
            shared.app_takeover if shared.app_mode else nullcontext(),
            _standing_by(shared, runtime.name) as standby,
        ):
            while lease := runtime.storage.new_lease():
                # A holder that has lost the app's earlier domain gets no more time for this one.
                patient = standby.holder is not None and not shared.has_stood_by
                await lease.stand_by(pause, is_fit, patient=patient)
                try:
                    return await runtime.attach(lease)
                except RecoveryInterlockError:
                    raise
                except (DomainUnreachable, ValueError) as error:
                    log.warning("%s, so it stands by again", error)
                    await asyncio.sleep(_RETRY_SECONDS)


@asynccontextmanager
async def _standing_by(shared: FederationRuntime, domain: str) -> AsyncIterator[Standby]:
    standby = await stand_by(shared.transport, domain)
    try:
        yield standby
    finally:
        with anyio.CancelScope(shield=True):
            await standby.close()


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
    return shared.domains.get(runtime.listed_as) is runtime
