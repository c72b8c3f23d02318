"""Which node owns an address, and what this node is doing with the partition that it is in.

A *domain* is a trust name. A *node* is a domain's part in one process. A *partition* is a fixed set
of a domain's addresses, with one owner at a time. The store says who that is.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, Literal

from unknot.core.address import is_spread_node
from unknot.core.shares import Shares, partition_of

Phase = Literal["setup", "serving", "moving", "closed", "draining", "gone"]

SETUP: Final = "setup"  # other domains' calls are held until its actors exist
SERVING: Final = "serving"
MOVING: Final = "moving"  # it still serves, and is closed as soon as no turn is open
CLOSED: Final = "closed"  # it starts no new turn, and holds calls for its next owner
DRAINING: Final = "draining"  # it has no next owner, so it finishes the calls that it has taken
GONE: Final = "gone"  # it has no actors here, and nothing of it is committed

TRANSITIONS: Final[dict[Phase, frozenset[Phase]]] = {
    SETUP: frozenset({SERVING}),
    SERVING: frozenset({MOVING, DRAINING}),
    MOVING: frozenset({CLOSED}),
    CLOSED: frozenset({GONE}),
    DRAINING: frozenset(),
    GONE: frozenset(),
}


class Partition:
    """A partition that this node owns. Only `assembly/` changes its phase."""

    def __init__(self, number: int, epoch: int, phase: Phase) -> None:
        self.number = number
        self.epoch = epoch
        """It rises with each owner. It is 0 in an ordinary domain, whose lease has the epoch."""
        self.phase = phase
        self.hand_back: Callable[[], None] = lambda: None
        """Once it is closed, this holds the calls of suspended runs for its next owner."""
        self._watchers: dict[Callable[[Phase], None], None] = {}

    def is_serving(self) -> bool:
        """Whether new work may begin."""
        return self.phase in (SERVING, MOVING)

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
        for callback in list(self._watchers):
            callback(phase)


class Placement:
    """The partitions that one node owns. An ordinary domain is one partition, on its one node."""

    def __init__(self, node: str) -> None:
        self.is_spread = is_spread_node(node)
        self.is_in_setup = True
        self.shares = Shares(0 if self.is_spread else 1)
        self.owned = {} if self.is_spread else {0: Partition(0, 0, SETUP)}
        self.elsewhere = Partition(-1, 0, GONE)
        """Stands for each partition that another node has."""
        self.is_certain: Callable[[], bool] = lambda: True
        """Whether the node's lease is sure to hold just now."""
        self._node = node
        self._set_up = asyncio.Event()

    def partition_of(self, address: str) -> Partition:
        """For an address of this domain."""
        return self.owned.get(partition_of(address) if self.is_spread else 0, self.elsewhere)

    def owns(self, address: str) -> bool:
        return self.partition_of(address).phase is not GONE

    def in_phase(self, phase: Phase) -> list[Partition]:
        return [each for each in self.owned.values() if each.phase is phase]

    def start_again(self) -> None:
        """A node that comes back after a crash owns nothing, and runs its `setup` again."""
        self.is_in_setup, self.shares, self.owned = True, Shares(0), {}
        self._set_up.clear()

    def end_setup(self) -> None:
        self.is_in_setup = False
        self._set_up.set()
        for partition in self.in_phase(SETUP):
            partition.enter(SERVING)

    async def until_set_up(self) -> None:
        await self._set_up.wait()

    def update(self, shares: Shares) -> tuple[list[Partition], frozenset[int]]:
        """Returns the partitions that have left, and the numbers of those that have arrived."""
        self.shares, before = shares, self.owned
        left = [each for each in before.values() if each.epoch != shares.epochs[each.number]]
        for partition in left:
            del before[partition.number]
        arrived = frozenset(shares.share_of(self._node)).difference(before)
        for number in sorted(arrived):
            phase: Phase = SETUP if self.is_in_setup else SERVING
            before[number] = Partition(number, shares.epochs[number], phase)
        return left, arrived
