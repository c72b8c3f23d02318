"""The order in which a replay gives recorded outcomes to a run's parallel branches.

It is the order in which they first came, so that a race has the same winner.
"""

import asyncio
import heapq
from typing import Final

_PASSES_FOR_A_BRANCH: Final = 3
"""How many passes of the loop a replayed branch gets to reach its next step."""


class ReplayOrder:
    """The branches that wait for their outcomes, by the offsets of their records."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []

    def place_for(self, offset: int) -> "asyncio.Future[None]":
        """A future that is done when the outcome at this offset may be given."""
        place = self._loop.create_future()
        if not self._waiting:
            self._loop.call_soon(self._give_next, 0)
        heapq.heappush(self._waiting, (offset, place))
        return place

    async def until_quiet(self) -> None:
        """Return when no branch waits here, and each has had time to reach its next step."""
        idle_passes = 0
        while idle_passes < _PASSES_FOR_A_BRANCH:
            idle_passes = 0 if self._waiting else idle_passes + 1
            await asyncio.sleep(0)

    def _give_next(self, passes: int) -> None:
        if not passes and not (place := heapq.heappop(self._waiting)[1]).done():
            place.set_result(None)
        if self._waiting:
            self._loop.call_soon(self._give_next, (passes or _PASSES_FOR_A_BRANCH) - 1)
