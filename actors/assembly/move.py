"""The first half of a move: the partitions go on serving until a moment when no turn is open.

Closing them then costs their callers only the handover itself. The shutdown does the rest.
"""

import asyncio
from collections.abc import Iterator

import anyio

from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.border.intake import can_be_handed_back
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import MOVING, SERVING
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Activity

_LOOK_SECONDS = 0.05
"""The end of each turn is looked at too. This finds the end of other work."""


async def move(domains: list[DomainRuntime], scheduler: Scheduler, seconds: float) -> None:
    """Returns when their partitions are closed, which is after `seconds` at the latest."""
    # One that is still in its `setup` has nothing to finish, and goes on holding its calls.
    moving = [
        (each, part)
        for each in domains
        if not each.placement.is_spread
        for part in each.placement.in_phase(SERVING)
    ]
    closed = asyncio.Event()

    def close() -> None:
        if not closed.is_set():
            closed.set()
            for domain, partition in moving:
                domain.intake.close([partition])

    def close_if_quiet() -> None:
        if not any(True for _ in holds_up_a_move(domains, scheduler)):
            close()

    for domain, partition in moving:
        domain.intake.move_with([each.intake for each in domains])
        partition.enter(MOVING)
        for mailbox in domain.directory.mailboxes():
            mailbox.wind_down()
    scheduler.call_after_turns(close_if_quiet)
    try:
        with anyio.move_on_after(seconds):
            close_if_quiet()
            while not closed.is_set():
                with anyio.move_on_after(_LOOK_SECONDS):
                    await closed.wait()
                close_if_quiet()
    finally:
        scheduler.call_after_turns(None)
        close()


def holds_up_a_move(
    domains: list[DomainRuntime], scheduler: Scheduler
) -> Iterator[Activity | None]:
    """A waiting call that can run only here counts as open: it would keep the others waiting."""
    yield from (work for work in scheduler.open_work() if not _is_readers_stream(work))
    for domain in domains:
        if not domain.placement.is_spread:  # there, a call outlives its partition's move
            yield from (call.owner for call in domain.outbound.calls.values())
    waiting = (call for ready in scheduler.ready() for call in (ready, *ready.mailbox.waiting()))
    yield from (call for call in waiting if not can_be_handed_back(call))


def _is_readers_stream(work: Activity) -> bool:
    """One that is opened during the move holds nothing up: it is ended with the partition."""
    if not (isinstance(work, Call) and isinstance(work.mailbox, Mailbox)):
        return False
    return work.kind == "stream" and work in (work.mailbox.readers or ())
