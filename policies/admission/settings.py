"""The settings of an executor."""

from collections.abc import Collection

from msgspec import Struct


class Admission(Struct, frozen=True, kw_only=True):
    """Makes an actor an executor, which accepts a delegation only if it can certify the SLA.

    `evictable` names the handlers that are safe to cancel part-way.
    """

    evictable: Collection[str] = ()

    def __post_init__(self) -> None:
        names = self.evictable
        if isinstance(names, str) or not isinstance(names, Collection):
            raise TypeError(f"evictable takes a list of handlers' names, such as [{names!r}]")
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"evictable takes handlers' names as strings, not {name!r}")
