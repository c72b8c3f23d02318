"""The end of a federation's lifetime, and of its domains'.

Accepted work finishes, the rest is cancelled, the actors stop, and each domain closes what it
holds. anyio's scopes bound every stage, and its task group closes the domains side by side. Turns
run in the scheduler's tasks, outside those scopes: anyio cancels again at every await, which would
cut a handler's clean-up short.
"""

import asyncio
import math
from contextlib import suppress

import anyio

from unknot.actors.assembly.move import move
from unknot.actors.assembly.open_calls import fail_open_calls
from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.domain.spawner import lifecycle_if_any
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.instance import has_hook
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import DRAINING, SERVING
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Home
from unknot.core.address import parse
from unknot.core.errors import ActorStopped, DomainUnreachable, UnknotError
from unknot.core.log import log

_UNWIND_SECONDS = 1.0
_LEAST_PATIENCE = 0.05
_CANCEL_ROUNDS = 4
_STOP_ROUNDS = 8
"""One actor's `on_stop` may activate a hosted actor, which must then stop in its turn."""
_POLL_SECONDS = 0.005


async def shut_down(federation: FederationRuntime) -> None:
    domains, closing = list(federation.domains.values()), federation.closing
    scheduler = federation.scheduler
    hands_over = _has_standby(federation)
    began = anyio.current_time()
    closing.begin(began, frozenset(federation.domains), hands_over=hands_over)
    for waiting in federation.standbys:
        waiting.cancel()
    # The shield is against a cancelled scope around the federation. Cancelling the task again
    # still cuts the shutdown short.
    with anyio.CancelScope(shield=True):
        try:
            if hands_over:
                await move(domains, scheduler, closing.seconds / 2)
            for partition in (each for domain in domains for each in domain.partitions_in(SERVING)):
                partition.enter(DRAINING)
            closing.stop_timers()
            for _, mailbox in _mailboxes(domains):
                mailbox.wind_down()
                if (lifecycle := lifecycle_if_any(mailbox)) is not None:
                    lifecycle.work.stop_timers()
            if not await _finish_turns(domains, scheduler, began, closing.seconds):
                fail_open_calls(domains, _cut_short, hooks=True)
                await _finish_work(domains, scheduler, _UNWIND_SECONDS)
            closing.begin_stopping_actors()
            patience, seen = max(closing.seconds, _UNWIND_SECONDS), set[Mailbox]()
            for _ in range(_STOP_ROUNDS):
                if actors := [entry for entry in _mailboxes(domains) if _is_due(entry[1], seen)]:
                    seen.update(mailbox for _, mailbox in actors)
                    stop = _stop_side_by_side if hands_over else _stop_actors
                    patience = await stop(actors, patience)
                    await _finish_work(domains, scheduler, patience)
        finally:
            fail_open_calls(domains, _cut_short, hooks=True)
            async with federation.resources:
                federation.resources.push_async_callback(federation.followers.close)
                await halt(domains, scheduler, None, to_standby=_has_standby(federation))


async def discard(federation: FederationRuntime, domain: DomainRuntime) -> None:
    """End one domain that has not served, or has lost its name, while the others carry on."""
    with anyio.CancelScope(shield=True):
        try:
            fail_open_calls([domain], _cut_short, hooks=True)
            patience = max(federation.closing.seconds, _UNWIND_SECONDS)
            await _stop_actors(_mailboxes([domain]), patience)
        finally:
            if federation.domains.get(domain.name) is domain:
                del federation.domains[domain.name]
            fail_open_calls([domain], _cut_short, hooks=True)
            to_standby = domain.intake.has_standby()
            await halt([domain], federation.scheduler, domain.home, to_standby=to_standby)


def abandon(domain: DomainRuntime, reason: str) -> None:
    """Another process has the domain, so nothing that is open here may be answered."""
    domain.intake.abandon(reason)
    fail_open_calls(
        [domain],
        lambda call: DomainUnreachable(f"{call.label} was cut off: {reason}", started=call.started),
        hooks=False,
    )


async def halt(
    domains: list[DomainRuntime],
    scheduler: Scheduler,
    only: Home | None,
    *,
    to_standby: bool = False,
) -> None:
    """End the domains at once, with no hook and no event. `only` spares the others' tasks."""
    for domain in domains:
        if to_standby:
            domain.mailbox.end_turn()  # what waits behind a recovery is handed back too
        domain.home.halt()
        domain.watcher.close()
        domain.hosting.clear()
        domain.mailbox.clear(lambda label: ActorStopped(f"{label} never ran: its domain shut down"))
    for domain, mailbox in _mailboxes(domains):
        if mailbox.supervisor is not None or not mailbox.is_idle():
            lifecycle = domain.spawner.lifecycle_of(mailbox)
            lifecycle.end()
            lifecycle.abandon("has stopped")
        domain.directory.remove(mailbox)
    try:
        await _cancel_tasks(scheduler, only)
    finally:
        async with anyio.create_task_group() as closers:
            for domain in domains:
                domain.intake.leave(to_standby=to_standby)
                closers.start_soon(_close, domain)


async def _close(domain: DomainRuntime) -> None:
    with anyio.CancelScope(shield=True):  # one domain's failure must not leave another's link open
        await domain.resources.aclose()


def _has_standby(federation: FederationRuntime) -> bool:
    """One is enough: a standby runs the same app, and is waiting at the first of its domains."""
    domains = federation.domains.values()
    return any(
        each.intake.has_standby() for each in domains if not federation.is_coordinator(each.name)
    )


def _mailboxes(domains: list[DomainRuntime]) -> list[tuple[DomainRuntime, Mailbox]]:
    return [(domain, mailbox) for domain in domains for mailbox in domain.directory.mailboxes()]


def _cut_short(call: Call | RemoteCall) -> UnknotError:
    return ActorStopped(
        f"{call.label} was cancelled because its federation shut down. "
        "Finish the work before leaving it, or give it a longer `shutdown`",
        started=call.started,
    )


async def _finish_work(domains: list[DomainRuntime], scheduler: Scheduler, seconds: float) -> bool:
    def is_finished() -> bool:
        return scheduler.is_idle() and not any(domain.outbound.calls for domain in domains)

    await asyncio.sleep(0)
    with anyio.move_on_after(seconds):
        while not is_finished():
            await (asyncio.sleep(_POLL_SECONDS) if scheduler.is_idle() else scheduler.until_idle())
    return is_finished()


async def _finish_turns(
    domains: list[DomainRuntime], scheduler: Scheduler, began: float, seconds: float
) -> bool:
    """Work has `seconds` from when the shutdown `began`, or from its own start during a move."""
    closed_at = anyio.current_time()
    if await _finish_work(domains, scheduler, began + seconds - closed_at):
        return True
    starts = [turn.started_at for _, mailbox in _mailboxes(domains) for turn in mailbox.turns()]
    latest = max((start for start in starts if start <= closed_at), default=began)
    return await _finish_work(domains, scheduler, latest + seconds - anyio.current_time())


def _is_due(mailbox: Mailbox, asked_before: set[Mailbox]) -> bool:
    """False for an actor that was asked to stop, and hangs."""
    return mailbox not in asked_before or not mailbox.running


async def _stop_actors(actors: list[tuple[DomainRuntime, Mailbox]], patience: float) -> float:
    """Each actor has `patience` seconds. It halves with each that hangs, to bound the total."""
    for domain, mailbox in sorted(actors, key=_age, reverse=True):
        if not _remove_if_plain(domain, mailbox) and not await _stop(domain, mailbox, patience):
            patience = max(patience / 2, _LEAST_PATIENCE)
    return patience


async def _stop_side_by_side(actors: list[tuple[DomainRuntime, Mailbox]], patience: float) -> float:
    """For a move, in which callers wait. Each actor waits only for one that it must outlast.

    Hosted keys go before the spawned actors, to which their `on_stop` may hand its last work.
    """
    stopped = {mailbox: asyncio.Event() for _, mailbox in actors}

    async def stop(domain: DomainRuntime, mailbox: Mailbox) -> None:
        if (first := _stops_after(mailbox)) in stopped:
            await stopped[first].wait()
        await _stop(domain, mailbox, patience)
        stopped[mailbox].set()

    for hosted in (True, False):
        async with anyio.create_task_group() as stops:
            for domain, mailbox in sorted(actors, key=_age, reverse=True):
                if _follows_a_key(mailbox) is not hosted:
                    continue
                if _remove_if_plain(domain, mailbox):
                    stopped[mailbox].set()
                else:
                    stops.start_soon(stop, domain, mailbox)
    return patience


def _remove_if_plain(domain: DomainRuntime, mailbox: Mailbox) -> bool:
    """An actor with nothing to finish or run needs no lifecycle in order to stop."""
    if mailbox.supervisor is None and mailbox.is_idle() and not has_hook(mailbox.actor, "on_stop"):
        domain.directory.remove(mailbox)
        return True
    return False


async def _stop(domain: DomainRuntime, mailbox: Mailbox, patience: float) -> bool:
    """False if the actor hung, and was cancelled."""
    lifecycle = domain.spawner.lifecycle_of(mailbox)
    with anyio.move_on_after(patience) as limit, suppress(UnknotError):
        await lifecycle.stop_and_wait()
    # Its children come next, and each has time of its own.
    if not limit.cancelled_caught or lifecycle.awaits_children:
        return True
    log.warning("%s did not stop in time, and is cancelled", mailbox.address)
    for turn in mailbox.turns():
        if turn.caller:  # or its domain would take the silence for "never started"
            turn.deliver(turn.truthful(_cut_short(turn)))
        turn.cancel()
    return False


def _stops_after(mailbox: Mailbox) -> Mailbox | None:
    lifecycle = lifecycle_if_any(mailbox)
    return lifecycle.stops_after.mailbox if lifecycle and lifecycle.stops_after else None


def _follows_a_key(mailbox: Mailbox) -> bool:
    """Whether it is a hosted key, or stops after one. A chain of those is never parted."""
    while (first := _stops_after(mailbox)) is not None:
        mailbox = first
    return parse(mailbox.address).key is not None


def _age(entry: tuple[DomainRuntime, Mailbox]) -> tuple[float, ...]:
    """The order of spawning, but an actor counts as just older than the one that it outlasts."""
    mailbox = entry[1]
    key: list[float] = [math.inf, mailbox.serial]
    lifecycle = lifecycle_if_any(mailbox)
    while lifecycle is not None and (lifecycle := lifecycle.stops_after) is not None:
        key.append(lifecycle.mailbox.serial)
    return tuple(reversed(key))


async def _cancel_tasks(scheduler: Scheduler, only: Home | None) -> None:
    for _ in range(_CANCEL_ROUNDS):
        if not (tasks := scheduler.tasks(only)):
            return
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_UNWIND_SECONDS)
    if stubborn := scheduler.tasks(only):
        log.error("%d tasks ignore their cancellation and are left running", len(stubborn))
