"""Empties some of a node's partitions for their next owners, while the node serves the rest.

The stages are those of a whole process's move: serve until no turn is open, close, let the turns
finish, and stop the actors.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

import anyio

from unknot.actors.assembly.move import holds_up_a_move
from unknot.actors.assembly.open_calls import calls_in
from unknot.actors.assembly.runtime import DomainRuntime, FederationRuntime
from unknot.actors.assembly.stopping import (
    STOP_ROUNDS,
    UNWIND_SECONDS,
    is_due,
    remove,
    stop_side_by_side,
    wind_down,
)
from unknot.actors.kernel.background import Work
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import GONE, MOVING, Partition
from unknot.core.errors import ActorStopped

_LOOK_SECONDS: Final = 0.005
_MAX_STOPPING: Final = 256
"""No further partition is closed while this many actors are stopping, since its callers would wait
for all of them."""
_MAX_AT_A_LOOK: Final = 16
"""No further partition is closed at a look that has begun to stop this many actors. Stopping one
takes 0.1 ms of the loop, and a call to one that stays needs several passes of it."""


def vacate(
    shared: FederationRuntime,
    node: DomainRuntime,
    partitions: list[Partition],
    on_emptied: Callable[[Partition], None],
    is_given_up: Callable[[], bool],
) -> Work:
    """The partitions are moving from now on. The work that this returns does the rest.

    No turn is waited for once the node `is_given_up` by its callers.
    """
    for partition in partitions:
        partition.enter(MOVING)
        for mailbox in node.directory.mailboxes(partition):
            mailbox.wind_down()
    return partial(_Vacating(shared, node, on_emptied, is_given_up).run, partitions)


class _Vacating:
    def __init__(
        self,
        shared: FederationRuntime,
        node: DomainRuntime,
        on_emptied: Callable[[Partition], None],
        is_given_up: Callable[[], bool],
    ) -> None:
        self._scheduler = shared.scheduler
        self._seconds = shared.closing.seconds
        self._node = node
        self._on_emptied = on_emptied
        self._is_given_up = is_given_up
        self._stopping = 0
        self._busy: set[Partition] | None = None
        """The partitions that had open work at a look in this pass of the loop."""

    async def run(self, partitions: list[Partition]) -> None:
        close_at = anyio.current_time() + self._seconds / 2
        async with anyio.create_task_group() as tasks:
            while partitions:
                is_patient = anyio.current_time() < close_at and not self._is_given_up()
                busy = self._find_busy() if is_patient else ()
                closing, most = [], min(self._stopping + _MAX_AT_A_LOOK, _MAX_STOPPING)
                for partition in partitions:
                    if partition not in busy and self._stopping < most:
                        closing.append(partition)
                        self._stopping += (count := len(self._node.directory.mailboxes(partition)))
                        tasks.start_soon(self._empty, partition, count)
                self._node.intake.close(closing)
                partitions = [each for each in partitions if each.phase is MOVING]
                await asyncio.sleep(_LOOK_SECONDS)

    async def _empty(self, partition: Partition, count: int) -> None:
        node, seen = self._node, set[Mailbox]()
        if is_slow := partition in self._find_busy(fresh=False):
            self._stopping -= count
        wind_down(node.directory.mailboxes(partition))
        if not await self._until_quiet(partition, self._seconds, self._is_given_up):
            self._cut_short(partition)
            await self._until_quiet(partition, UNWIND_SECONDS)
        patience = max(self._seconds, UNWIND_SECONDS)
        for _ in range(STOP_ROUNDS):
            if mailboxes := [m for m in node.directory.mailboxes(partition) if is_due(m, seen)]:
                seen.update(mailboxes)
                await stop_side_by_side([(node, each) for each in mailboxes], patience)
                await self._until_quiet(partition, patience)
        self._cut_short(partition)
        for mailbox in node.directory.mailboxes(partition):
            remove(node, mailbox)
        partition.enter(GONE)
        if not is_slow:
            self._stopping -= count
        self._on_emptied(partition)

    async def _until_quiet(
        self, partition: Partition, seconds: float, is_in_vain: Callable[[], bool] = lambda: False
    ) -> bool:
        with anyio.move_on_after(seconds) as limit:
            while partition in self._find_busy(fresh=False):
                if is_in_vain():
                    return False
                await asyncio.sleep(_LOOK_SECONDS)
        return not limit.cancelled_caught

    def _find_busy(self, *, fresh: bool = True) -> set[Partition]:
        """One look serves all the partitions that ask in a pass of the loop."""
        home, partition_of = self._node.home, self._node.placement.partition_of
        if fresh or self._busy is None:
            work = (each for each in holds_up_a_move([self._node], self._scheduler) if each)
            self._busy = {partition_of(e.address) for e in work if e.home is home}
            home.loop.call_soon(self._forget_busy)
        return self._busy

    def _forget_busy(self) -> None:
        self._busy = None

    def _cut_short(self, partition: Partition) -> None:
        calls = list(calls_in(self._node.directory.mailboxes(partition)))
        for call in calls:
            call.cut_off()
        for call in calls:
            if call.kind == "hook" and call.reply is None:
                call.cancel()
            else:
                call.fail(call.truthful(_moved(call)))


def _moved(call: Call) -> ActorStopped:
    return ActorStopped(
        f"{call.label} was cancelled because its actor moved to another node. Make long work a "
        "run, or give the federation a longer `shutdown`",
        started=call.started,
    )
