"""The settings of an executor."""

from collections.abc import Collection

from msgspec import Struct


class Admission(Struct, frozen=True, kw_only=True):
    """Makes an actor an executor, which accepts a delegation only if it can certify the SLA.

    There is nothing to tune: the executor learns how long its handlers take, and its `concurrency`
    is its number of slots.

    Args:
        evictable: The names of handlers that are safe to cancel part-way. A refusal of one of them
            offers to run it in an idle slot, with no promise.

    Raises:
        TypeError: `evictable` is not a collection of strings.

    Example:
        `await domain.spawn(Model, "model", concurrency=8, admission=Admission())`
    """

    evictable: Collection[str] = ()

    def __post_init__(self) -> None:
        names = self.evictable
        if isinstance(names, str) or not isinstance(names, Collection):
            raise TypeError(f"evictable takes a list of handlers' names, such as [{names!r}]")
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"evictable takes handlers' names as strings, not {name!r}")
