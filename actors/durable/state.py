"""A durable class's state as bytes, and the step from an earlier version of it.

Reading is strict. Stored state that would lose a field on the way in is refused, so that it can
never be written back trimmed. There is one `StateType` for each class, and it never changes.
"""

import math
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, Final, Generic, TypeVar, get_args, get_origin, get_type_hints

from unknot.actors.kernel.instance import Instance
from unknot.core.checks import require_count
from unknot.core.errors import StoreError
from unknot.core.log import text_of
from unknot.storage.rows import Entry, State
from unknot.values import Codec, Refs, Unfit, detached_fields, encode, has_varying_default, migrated

S = TypeVar("S")

MAX_STATE_BYTES: Final = 16 * 1024**2


class DurableInstance(Instance, Generic[S]):
    """The part of `DurableActor` that the runtime relies on."""

    __slots__ = ()

    state_version: ClassVar[int] = 1
    """Raise this, and define `migrate`, for any change but a new field with a default."""

    @classmethod
    def migrate(cls, data: Any, version: int) -> Any:
        """Override this to turn state of an earlier `version` into that of `state_version`.

            @classmethod
            def migrate(cls, data, version):
                if version < 2:
                    data["history"] = data.pop("lines")
                return data

        Args:
            data: The stored state, with each record as a dict and each enum's member as its value.
                These remember their classes, so what is kept or moved comes back as it was.
            version: The `state_version` under which it was stored.

        Returns:
            Plain data that fits the state's class. A new dict or value is read by its annotation,
            so give an instance where that leaves a choice, as in a union.
        """
        raise NotImplementedError(f"{cls.__name__} does not define it")


class StateType:
    def __init__(self, cls: type[DurableInstance[Any]]) -> None:
        require_count(f"{cls.__name__}.state_version", cls.state_version)
        self._cls = cls
        self.version = cls.state_version
        self.new: Callable[[], Any] = _state_class(cls)
        self._name = getattr(self.new, "__name__", str(self.new))
        self._codec = Codec(self.new, detached=True)
        self.decode = self._codec.decode
        self._blank: bytes | None = None

    @cached_property
    def logs(self) -> dict[str, Codec]:
        """The fields that are logs, each with the codec of its entries."""
        return {name: Codec(item) for name, item in detached_fields(self.new).items()}

    def encode(self, state: object, refs: Refs, items: float = math.inf) -> bytes:
        return encode(state, refs, detached=True, items=items)

    def blank(self, refs: Refs) -> bytes:
        """The bytes of a new state, or none if they may differ from one to the next.

        Raises `TypeError` if the class cannot serve as a state.
        """
        if self._blank is None:
            try:
                self._codec.verify(refs)
                for codec in self.logs.values():
                    codec.verify(refs)
                data = self._codec.encode(state := self.new(), refs)
                self._blank = b"" if has_varying_default(state) else data
            except Exception as error:
                raise TypeError(
                    f"{self._name} cannot be the state of {self._cls.__name__}: {text_of(error)}. "
                    "Use a record that can cross a border, with a default for every field"
                ) from error
        return self._blank

    def load(self, stored: State, refs: Refs) -> tuple[Any, bytes]:
        """The state, and the bytes that it has in today's class. Raises `StoreError`."""
        actor, version = self._cls.__name__, stored.state_version
        if version > self.version:
            raise _unreadable(
                stored,
                f"has state_version {version}, and {actor} has {self.version}",
                "Run the later code that wrote it",
            )
        try:
            if version == self.version:
                state = self._codec.decode(stored.data, refs)
            else:
                plain = migrated(stored.data, partial(self._migrate, stored), refs)
                state = self._codec.from_plain(plain, refs)
            return state, self.encode(state, refs)
        except Unfit as error:
            if version == self.version:
                remedy = f"Undo the change, or raise {actor}.state_version and define migrate"
                raise _unreadable(stored, f"does not fit {self._name}: {error}", remedy) from None
            problem = f"does not fit {self._name} after migrating from version {version}: {error}"
            raise _unreadable(stored, problem, f"Mend {actor}.migrate") from None

    def loads_alike(self, stored: State, state: Any, data: bytes, refs: Refs) -> bool:
        """Whether each load of `stored` gives this same `state`, whose bytes are `data`."""
        if data == stored.data:
            return True
        if has_varying_default(state):
            return False
        return stored.state_version < self.version or self.load(stored, refs)[1] == data

    def load_entries(self, field: str, entries: list[Entry], refs: Refs) -> list[Any]:
        """Entries of the log in this field, as today's class has them. Raises `StoreError`."""
        migrates = hasattr(self._cls, "migrate_entry")
        if not (migrates and any(entry.state_version < self.version for entry in entries)):
            with suppress(Unfit):  # one by one, the error names the entry
                return self.logs[field].decode_all([entry.data for entry in entries], refs)
        return [self._load_entry(field, entry, refs) for entry in entries]

    def _load_entry(self, field: str, entry: Entry, refs: Refs) -> Any:
        codec, version, actor = self.logs[field], entry.state_version, self._cls.__name__
        try:
            if version < self.version and (step := getattr(self._cls, "migrate_entry", None)):
                plain = migrated(entry.data, lambda data: step(field, data, version), refs)
                return codec.from_plain(plain, refs)
            return codec.decode(entry.data, refs)
        except Exception as error:
            remedy = (
                "Run the later code that wrote it"
                if version > self.version
                else f"Raise {actor}.state_version, and convert it in the classmethod "
                f"{actor}.migrate_entry(field, data, version)"
            )
            raise StoreError(
                f"entry {entry.offset} of {field} in {entry.address}, of state_version {version}, "
                f"does not fit: {text_of(error)}. {remedy}. The entry is untouched"
            ) from error

    def _migrate(self, stored: State, plain: Any) -> Any:
        migrate = f"{self._cls.__name__}.migrate"
        try:
            return self._cls.migrate(plain, stored.state_version)
        except Exception as error:
            problem = (
                f"has state_version {stored.state_version}, and {migrate} raised "
                f"{type(error).__name__}: {text_of(error)}"
            )
            remedy = f"Make the classmethod {migrate}(data, version) convert it to {self._name}"
            raise _unreadable(stored, problem, remedy) from error


state_type_of: Callable[[type], StateType] = lru_cache(maxsize=4096)(StateType)


def _unreadable(stored: State, problem: str, remedy: str) -> StoreError:
    return StoreError(
        f"the stored state of {stored.address} {problem}. {remedy}. The state is untouched"
    )


def _state_class(cls: type) -> Any:
    found = _argument_for_state(cls)
    if found is None or isinstance(found, TypeVar):
        raise TypeError(
            f"{cls.__name__} does not name its state: "
            f"write `class {cls.__name__}(DurableActor[State])`, where State is a dataclass"
        )
    holder = types.SimpleNamespace(__annotations__={"state": found})
    module = sys.modules.get(cls.__module__)
    return get_type_hints(holder, vars(module) if module else {})["state"]


def _argument_for_state(cls: type) -> Any:
    """What stands for `S` in `cls`, following type variables through generic bases."""
    if cls is DurableInstance:
        return vars(cls)["__parameters__"][0]
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, DurableInstance):
            found = _argument_for_state(origin)
            given = dict(zip(vars(origin)["__parameters__"], get_args(base), strict=False))
            if isinstance(found, TypeVar):
                found = given.get(found)
            elif given and get_origin(found) is not None and found.__parameters__:
                found = found[tuple(given[each] for each in found.__parameters__)]
            if found is not None:
                return found
    return None
