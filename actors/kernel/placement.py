"""Which node owns an address, and what this node is doing with the partition that it is in.

A *domain* is a trust name. A *node* is a domain's part in one process. A *partition* is a fixed set
of a domain's addresses, with one owner at a time. The store's lease says who that is.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, Literal

from unknot.core.address import parse

Phase = Literal["setup", "serving", "moving", "closed", "draining"]

SETUP: Final = "setup"  # other domains' calls are held until its actors exist
SERVING: Final = "serving"
MOVING: Final = "moving"  # it still serves, and is closed as soon as no turn is open
CLOSED: Final = "closed"  # it starts no new turn, and holds calls for its next owner
DRAINING: Final = "draining"  # it has no next owner, so it finishes the calls that it has taken

TRANSITIONS: Final[dict[Phase, frozenset[Phase]]] = {
    SETUP: frozenset({SERVING}),
    SERVING: frozenset({MOVING, DRAINING}),
    MOVING: frozenset({CLOSED}),
    CLOSED: frozenset(),
    DRAINING: frozenset(),
}


class Partition:
    """A partition that this node owns. Only `assembly/` changes its phase."""

    def __init__(self) -> None:
        self.phase: Phase = SETUP
        self._watchers: dict[Callable[[Phase], None], None] = {}
        self._opened = asyncio.Event()

    def is_serving(self) -> bool:
        """Whether new work may begin."""
        return self.phase in (SERVING, MOVING)

    async def until_set_up(self) -> None:
        await self._opened.wait()

    @contextmanager
    def watched(self, callback: Callable[[Phase], None]) -> Iterator[None]:
        """Call it at once with each phase that the partition enters during the block."""
        self._watchers[callback] = None
        try:
            yield
        finally:
            del self._watchers[callback]

    def enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], (self.phase, phase)
        self.phase = phase
        self._opened.set()
        for callback in list(self._watchers):
            callback(phase)


class Placement:
    """One node's view of who owns what. Each domain is one partition, and names its one node."""

    def __init__(self, domain: str) -> None:
        self.node = domain
        """The name by which links and the wait graph know this node."""
        self.partitions = [Partition()]
        """Those that this node owns."""

    def node_of(self, address: str) -> str:
        return parse(address).domain

    def partition_of(self, address: str) -> Partition:
        """For an address of this node."""
        return self.partitions[0]
