"""A bounded series that keeps the most telling item of each stretch of time."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
Rank = tuple[float, ...]

_LEAST_WIDTH = 2.0**-10


class _Kept(NamedTuple):
    """The time and rank of an item that is held."""

    time: float
    rank: Rank
    number: int


class Thinned(Generic[T]):
    """A series that holds every item up to `limit`, and from then on one for each `width` seconds.

    The width doubles as needed, so stretches merge whole, and one without items costs nothing.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: dict[_Kept, T] = {}
        self._offered = 0
        self.width = 0.0

    def __iter__(self) -> Iterator[T]:
        return iter(self._items.values())

    def offer(self, time: float, rank: Rank, make: Callable[[], T]) -> None:
        """Times never fall. `make` is called only if the item is kept."""
        last = next(reversed(self._items), None)
        if self.width and last is not None and self._stretch(last) == time // self.width:
            if rank <= last.rank:
                return
            del self._items[last]
        self._offered += 1
        self._items[_Kept(time, rank, self._offered)] = make()
        while len(self._items) > self._limit:
            self.width = 2 * self.width or _LEAST_WIDTH
            stretches = groupby(self._items, self._stretch)
            best = (max(group, key=lambda kept: kept.rank) for _, group in stretches)
            self._items = {kept: self._items[kept] for kept in best}

    def forget_before(self, time: float) -> None:
        self._items = {kept: item for kept, item in self._items.items() if kept.time >= time}

    def _stretch(self, kept: _Kept) -> float | None:
        """The first item stands alone, since running totals count from it."""
        return kept.time // self.width if kept.number > 1 else None
