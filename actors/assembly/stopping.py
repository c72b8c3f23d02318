"""Stops a set of actors whose turns have ended, within a bound and in the order that they need."""

import asyncio
import math
from contextlib import suppress

import anyio

from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.domain.spawner import lifecycle_if_any
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.instance import has_hook
from unknot.actors.kernel.mailbox import Mailbox
from unknot.core.address import parse
from unknot.core.errors import ActorStopped, UnknotError
from unknot.core.log import log

UNWIND_SECONDS = 1.0
STOP_ROUNDS = 8
"""How often the actors are gone through. One's `on_stop` may activate a hosted actor, which must
then stop in its turn."""
_LEAST_PATIENCE = 0.05


def wind_down(mailboxes: list[Mailbox]) -> None:
    """End what would otherwise stay open, or come again, for ever."""
    for mailbox in mailboxes:
        mailbox.wind_down()
        if (lifecycle := lifecycle_if_any(mailbox)) is not None:
            lifecycle.work.stop_timers()


def remove(domain: DomainRuntime, mailbox: Mailbox) -> None:
    """End the actor at once, with no hook."""
    if mailbox.supervisor is not None or not mailbox.is_idle():
        lifecycle = domain.spawner.lifecycle_of(mailbox)
        lifecycle.end()
        lifecycle.abandon("has stopped")
    domain.directory.remove(mailbox)


def cut_short(call: Call | RemoteCall) -> UnknotError:
    return ActorStopped(
        f"{call.label} was cancelled because its federation shut down. "
        "Finish the work before leaving it, or give it a longer `shutdown`",
        started=call.started,
    )


def is_due(mailbox: Mailbox, asked_before: set[Mailbox]) -> bool:
    """False for an actor that was asked to stop, and hangs."""
    return mailbox not in asked_before or not mailbox.running


async def stop_actors(actors: list[tuple[DomainRuntime, Mailbox]], patience: float) -> float:
    """Each actor has `patience` seconds. It halves with each that hangs, to bound the total."""
    for domain, mailbox in sorted(actors, key=_age, reverse=True):
        if not _remove_if_plain(domain, mailbox) and not await _stop(domain, mailbox, patience):
            patience = max(patience / 2, _LEAST_PATIENCE)
    return patience


async def stop_side_by_side(actors: list[tuple[DomainRuntime, Mailbox]], patience: float) -> float:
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
            turn.deliver(turn.truthful(cut_short(turn)))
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
