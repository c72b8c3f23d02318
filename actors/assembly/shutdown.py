"""The end of a federation's lifetime, and of its domains'.

Accepted work finishes, the rest is cancelled, the actors stop, and each domain closes what it
holds. anyio's scopes bound every stage, and its task group closes the domains side by side. Turns
run in the scheduler's tasks, outside those scopes: anyio cancels again at every await, which would
cut a handler's clean-up short.
"""

import asyncio

import anyio

from unknot.actors.assembly.move import move
from unknot.actors.assembly.open_calls import fail_open_calls
from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime
from unknot.actors.assembly.stopping import (
    STOP_ROUNDS,
    UNWIND_SECONDS,
    cut_short,
    is_due,
    remove,
    stop_actors,
    stop_side_by_side,
    wind_down,
)
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import DRAINING, SERVING
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Home
from unknot.core.errors import ActorStopped, DomainUnreachable
from unknot.core.log import log

_CANCEL_ROUNDS = 4
_POLL_SECONDS = 0.005


async def shut_down(federation: FederationRuntime) -> None:
    """Each node of a spread domain first gives its partitions away, while all still serve."""
    try:
        if members := [each.membership for each in federation.domains.values() if each.membership]:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as leaving:
                    for member in members:
                        leaving.start_soon(member.leave)
    finally:
        await _end(federation)


async def _end(federation: FederationRuntime) -> None:
    domains, closing = list(federation.domains.values()), federation.closing
    scheduler = federation.scheduler
    hands_over = _has_standby(federation)
    began = anyio.current_time()
    closing.begin(began, frozenset(each.home.node for each in domains), hands_over=hands_over)
    for waiting in federation.standbys:
        waiting.cancel()
    # The shield is against a cancelled scope around the federation. Cancelling the task again
    # still cuts the shutdown short.
    with anyio.CancelScope(shield=True):
        try:
            if hands_over:
                await move(domains, scheduler, closing.seconds / 2)
            for domain in domains:
                for partition in domain.placement.in_phase(SERVING):
                    partition.enter(DRAINING)
            closing.stop_timers()
            wind_down([mailbox for _, mailbox in _mailboxes(domains)])
            if not await _finish_turns(domains, scheduler, began, closing.seconds):
                fail_open_calls(domains, cut_short, hooks=True)
                await _finish_work(domains, scheduler, UNWIND_SECONDS)
            closing.begin_stopping_actors()
            patience, seen = max(closing.seconds, UNWIND_SECONDS), set[Mailbox]()
            for _ in range(STOP_ROUNDS):
                if actors := [entry for entry in _mailboxes(domains) if is_due(entry[1], seen)]:
                    seen.update(mailbox for _, mailbox in actors)
                    stop = stop_side_by_side if hands_over else stop_actors
                    patience = await stop(actors, patience)
                    await _finish_work(domains, scheduler, patience)
        finally:
            fail_open_calls(domains, cut_short, hooks=True)
            async with federation.resources:
                federation.resources.push_async_callback(federation.followers.close)
                await halt(domains, scheduler, None, to_standby=_has_standby(federation))


async def discard(federation: FederationRuntime, domain: DomainRuntime) -> None:
    """End one domain that has not served, or has lost its name, while the others carry on."""
    with anyio.CancelScope(shield=True):
        try:
            fail_open_calls([domain], cut_short, hooks=True)
            patience = max(federation.closing.seconds, UNWIND_SECONDS)
            await stop_actors(_mailboxes([domain]), patience)
        finally:
            if federation.domains.get(domain.listed_as) is domain:
                del federation.domains[domain.listed_as]
            fail_open_calls([domain], cut_short, hooks=True)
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
        remove(domain, mailbox)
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


async def _cancel_tasks(scheduler: Scheduler, only: Home | None) -> None:
    for _ in range(_CANCEL_ROUNDS):
        if not (tasks := scheduler.tasks(only)):
            return
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=UNWIND_SECONDS)
    if stubborn := scheduler.tasks(only):
        log.error("%d tasks ignore their cancellation and are left running", len(stubborn))
