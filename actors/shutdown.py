"""Leaving a federation: finish what was accepted, cancel the rest, stop actors newest first."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack

from unknot.actors.border.outbound import RemoteCall
from unknot.actors.call import Call, Task
from unknot.actors.cell import Cell
from unknot.actors.core import Core
from unknot.actors.hub import Hub, log
from unknot.actors.lifecycle import has_hook
from unknot.transport.errors import ActorStopped, UnknotError

_UNWIND_SECONDS = 1.0
_LEAST_PATIENCE = 0.05
_CANCEL_ROUNDS = 3
_POLL_SECONDS = 0.005


def open_calls(domains: list[Core]) -> Iterator[Call | RemoteCall]:
    """Those that wait come before those that run, so that failing them in order starts nothing."""
    cells = [cell for domain in domains for cell in domain.cells.values() if cell.running]
    for cell in cells:
        yield from cell.followers()
        yield from reversed(list(cell.waiting()))
        yield from list(cell.life().stop_waits) if cell.has_life() else ()
    for cell in cells:
        yield from cell.turns()
    for domain in domains:
        yield from list(domain.outbound.calls.values())


def fail_open_calls(
    domains: list[Core], error: Callable[[Call | RemoteCall], UnknotError], *, hooks: bool
) -> None:
    # The callee's side of a call comes first, and knows whether the call has started.
    by_callee: dict[str, UnknotError] = {}
    for call in open_calls(domains):
        if call.kind != "hook" or (hooks and call.reply is not None):
            call.fail(by_callee.setdefault(call.key, error(call)) if call.key else error(call))
        elif hooks:
            call.cancel()


async def shut_down(hub: Hub, domains: list[Core]) -> None:
    loop = asyncio.get_running_loop()
    hub.begin_closing(loop.time())
    try:
        for cell in _cells(domains):
            if cell.has_life():
                cell.life().chores.stop_timers()
        if not await _finish_work(domains, hub.shutdown):
            fail_open_calls(domains, _cut_short, hooks=True)
            await _finish_work(domains, _UNWIND_SECONDS)
        hub.stopping_actors = True
        await _stop_actors(domains, max(hub.shutdown, _UNWIND_SECONDS))
    finally:
        fail_open_calls(domains, _cut_short, hooks=True)
        await halt(domains)
        if hub.uninstrument is not None:
            hub.uninstrument()


async def halt(domains: list[Core]) -> None:
    """End everything at once, with no hook and no event."""
    for domain in domains:
        domain.halted = True
        domain.watcher.close()
        domain.mailbox.clear(lambda label: ActorStopped(f"{label} never ran: its domain shut down"))
    for cell in _cells(domains):
        if cell.has_life() or cell.running:
            cell.life().abandon("has stopped")
            cell.life().end()
    for domain in domains:
        domain.completed += sum(cell.completed for cell in domain.cells.values())
        domain.cells.clear()
        domain.admission.gates.clear()
    async with AsyncExitStack() as links:  # each is closed, even if one's closing is cancelled
        for domain in domains:
            links.push_async_callback(domain.port.link.close)
        await _cancel_tasks(domains)


def _cells(domains: list[Core]) -> list[Cell]:
    return [cell for domain in domains for cell in domain.cells.values()]


def _cut_short(call: Call | RemoteCall) -> UnknotError:
    return ActorStopped(
        f"{call.label} was cancelled because its federation shut down. "
        "Finish the work before leaving it, or give it a longer `shutdown`",
        started=call.started,
    )


async def _finish_work(domains: list[Core], seconds: float) -> bool:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    await asyncio.sleep(0)
    while True:
        tasks = [task for domain in domains for task in domain.runner.tasks | domain.compensations]
        if not tasks and not any(domain.outbound.calls for domain in domains):
            return True
        if (left := deadline - loop.time()) <= 0:
            return False
        if tasks:
            await asyncio.wait(tasks, timeout=left)
        else:
            await asyncio.sleep(min(left, _POLL_SECONDS))


async def _stop_actors(domains: list[Core], patience: float) -> None:
    """Each actor has `patience` seconds. It halves with each that hangs, to bound the total."""
    loop = asyncio.get_running_loop()
    for cell in sorted(_cells(domains), key=lambda cell: -cell.serial):
        if not (cell.has_life() or cell.running or has_hook(cell.actor, "on_stop")):
            cell.domain.remove(cell)
            continue
        life = cell.life()
        life.stop()
        deadline = loop.time() + patience
        while not life.ended:
            left = max(deadline - loop.time(), _POLL_SECONDS)
            tasks = cell.domain.runner.tasks
            done, _ = await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if not life.ended and (not done or loop.time() > deadline):
                log.warning("%s did not stop in time, and is cancelled", cell.address)
                for turn in cell.turns():
                    turn.cancel()
                patience = max(patience / 2, _LEAST_PATIENCE)
                break
    await _finish_work(domains, patience)


async def _cancel_tasks(domains: list[Core]) -> None:
    tasks: list[Task] = []
    for _ in range(_CANCEL_ROUNDS + 1):
        tasks = [task for domain in domains for task in domain.runner.tasks | domain.errands]
        if not tasks:
            return
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_UNWIND_SECONDS)
    if stubborn := [task for task in tasks if not task.done()]:
        log.error("%d tasks ignore their cancellation and are left running", len(stubborn))
