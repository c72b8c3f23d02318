"""`Log`, the part of a durable state that a turn pays for only as far as it uses it."""

import copy
from collections.abc import AsyncIterator, Iterable
from typing import Any, Protocol, Self, TypeVar

from unknot.core.checks import require_count
from unknot.values import Detached

T = TypeVar("T")


class LogAccess(Protocol):
    """One field's entries, as one turn may use them."""

    def check(self, what: str, *, writes: bool) -> None:
        """Raise `RuntimeError` if the running code may not do this."""

    def encode(self, values: Iterable[object]) -> list[bytes]: ...

    async def read(self, name: str, offsets: range, new: list[bytes]) -> list[Any]:
        """The stored entries at `offsets`, and then the `new` ones, decoded."""

    def follow(self, after: int) -> AsyncIterator[tuple[int, Any]]: ...


class Log(Detached[T]):
    """A list that only grows at its end, as a top-level field of a durable actor's state.

        @dataclass
        class Chat:
            messages: Log[ModelMessage] = field(default_factory=Log)

    Its entries are rows of their own, which are committed and rolled back with the turn. They do
    not count towards the state's size, and a turn loads only those that it reads.
    """

    __slots__ = ("__orig_class__", "_access", "_end", "_first", "_name", "_new")

    def __init__(self, entries: Iterable[T] = (), /) -> None:
        self._name = ""
        """What its rows are stored under. It has none until its first commit."""
        self._first = self._end = 1
        """The offsets of its stored entries, as for a `range`."""
        self._new: list[Any] = []
        """The entries since the last commit. They are encoded once the log is in a turn's state."""
        self._access: LogAccess | None = None
        self.extend(entries)

    def __len__(self) -> int:
        return self._end - self._first + len(self._new)

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} entries>"

    def __eq__(self, other: object) -> bool:
        """Two copies of a state are equal if their logs span the same offsets."""
        return isinstance(other, Log) and (self.handle(), len(self)) == (other.handle(), len(other))

    def __iter__(self) -> Any:
        raise TypeError("a Log's entries are in the store: iterate over `await log.read()`")

    def append(self, entry: T, /) -> None:
        """Add an entry. It is copied at once.

        Raises:
            InvalidCall: It does not fit the annotation, or is over 16 MiB.
            RuntimeError: This is a reader, or no turn of the log's actor.
        """
        self.extend((entry,))

    def extend(self, entries: Iterable[T], /) -> None:
        """Add all of the entries or, if one is refused as `append` would, none."""
        if self._access is None:
            self._new += map(copy.deepcopy, list(entries))
        else:
            self._access.check("a change to a Log", writes=True)
            self._new += self._access.encode(entries)

    def drop(self, count: int, /) -> None:
        """Delete the oldest `count` entries, or all if there are fewer."""
        require_count("count", count, least=0)
        if self._access is not None:
            self._access.check("a change to a Log", writes=True)
        self._first += min(count, len(self))
        del self._new[: max(0, self._first - self._end)]
        self._end = max(self._end, self._first)

    async def read(self, start: int = 0, stop: int | None = None) -> list[T]:
        """Fresh copies of the entries, as `entries[start:stop]` would give. This turn's count too.

        Raises:
            StoreError: The store is away, or an old entry no longer fits.
        """
        start, stop, _ = slice(start, stop).indices(len(self))
        stored = range(self._first, self._end)
        new = self._new[max(0, start - len(stored)) : max(0, stop - len(stored))]
        if self._access is None:
            return copy.deepcopy(new)
        self._access.check("log.read()", writes=False)
        return await self._access.read(self._name, stored[start:stop], new)

    def follow(self, after: int = 0) -> AsyncIterator[tuple[int, T]]:
        """In a reader: each committed entry past the offset `after`, and then each new one.

            @reader
            async def watch(self, after: int) -> AsyncIterator[tuple[int, str]]:
                async for offset, note in self.state.notes.follow(after):
                    yield offset, note

        Offsets count from 1, and are not used again after a `drop`.

        Raises:
            RuntimeError: The handler is not a `@reader`.
        """
        require_count("after", after, least=0)
        if self._access is None:
            raise RuntimeError("log.follow() works only on a log of `self.state`, in a @reader")
        return self._access.follow(after)

    # For the runtime.

    def handle(self) -> list[Any]:
        return [self._name, self._first, self._end]

    @classmethod
    def from_handle(cls, handle: list[Any]) -> Self:
        name, first, end = handle
        return cls().__unknot_load__(name, first, end, [])

    @classmethod
    def from_items(cls, items: list[Any]) -> Self:
        return cls().__unknot_load__("", 1, 1, items)

    def __unknot_load__(self, name: str, first: int, end: int, new: list[Any]) -> Self:
        self._name, self._first, self._end, self._new = name, first, end, new
        return self

    def __unknot_join__(self, access: LogAccess) -> None:
        """Become part of a turn's state."""
        if self._access is None:
            self._new = access.encode(self._new)
        self._access = access

    def __unknot_place__(self, name: str, start: int) -> None:
        """Take a name in the store, with offsets that count on from `start`."""
        self._name, self._first, self._end = name, self._first + start - 1, self._end + start - 1

    def __unknot_take__(self) -> list[tuple[int, bytes]]:
        """The new entries with their offsets. From now on they count as stored."""
        taken, self._new = list(enumerate(self._new, self._end)), []
        self._end += len(taken)
        return taken
