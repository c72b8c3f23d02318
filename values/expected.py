"""An annotation as a tree that checks values. `records` adds the classes, and builds the tree.

A value that fits is returned as it is. One that does not is converted where msgspec would convert
it, such as a list to a tuple or text to a date, and is otherwise refused.
"""

from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import is_
from typing import Annotated, Any, Final

from msgspec import Meta, MsgspecError, Raw, msgpack

from unknot.values import models
from unknot.values.context import Place, Reading, Unfit, attempt, mismatch
from unknot.values.detached import MISPLACED, Detached
from unknot.values.format import ATOMS, PACK_ERRORS

SEQUENCES: Final[dict[Any, type]] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, deque)},
    **dict.fromkeys([abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([abc.Set, abc.MutableSet], set),
}
MAPPINGS: Final[dict[Any, type]] = {
    **{cls: cls for cls in (dict, OrderedDict, Counter, defaultdict)},
    **dict.fromkeys([abc.Mapping, abc.MutableMapping], dict),
}
"""Each annotation, and the class to make if the value is not an instance of it."""

_ARRAYS: Final = (list, tuple, set, frozenset, deque)


class Expected:
    """What an annotation expects of a value. The base accepts everything, as `Any` does."""

    name = "Any"
    exact: frozenset[type] = frozenset()
    """Classes whose instances fit with no further check."""
    texts: frozenset[str] = frozenset()
    """The same for the strings of a `Literal`."""

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        return value

    def fits(self, value: Any) -> bool:
        """True if it is quick to see that `check` would return the value as it is."""
        return self is ANYTHING or type(value) in self.exact

    def all_fit(self, values: Iterable[Any]) -> bool:
        is_exact = self is ANYTHING or self.exact.issuperset(map(type, values))
        return is_exact or all(map(self.fits, values))

    def holds(self, value: object) -> bool:
        """Whether the value is of this type on the outside, so that a union tries this first."""
        return True

    @property
    def options(self) -> Sequence["Expected"]:
        """The alternatives that it stands for, with no union, alias or constraint around them."""
        return (self,)

    def children(self) -> Iterable["Expected"]:
        """What a value's parts are checked against."""
        return ()

    def within(self, seen: set[Any]) -> Iterator["Expected"]:
        """Its options and all that they hold, down to the records, apart from those `seen`."""
        for option in self.options:
            if option not in seen:
                seen.add(option)
                yield option
                for child in option.children():
                    yield from child.within(seen)

    def part(self, step: object) -> "Expected | None":
        """What may stand at an index, at `KEY`, or at the 1-tuple of a key. None if nothing."""
        return None


ANYTHING: Final = Expected()
ANYTHING.exact = ATOMS
KEY: Final = object()


class Unsupported(Expected):
    """An annotation that no value can be checked against. It fails only when it is needed."""

    def __init__(self, cause: object) -> None:
        self.name = "?"
        self.problem = (
            f"its annotation cannot be checked ({cause}): use a type that msgspec or pydantic "
            "supports, defined or imported at module level"
        )

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        raise Unfit(self.problem, at)

    def holds(self, value: object) -> bool:
        return False


class Scalar(Expected):
    """A class with no parts, such as `int` or `date`."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.name = "None" if cls is type(None) else cls.__name__
        self.exact = frozenset({cls})

    def holds(self, value: object) -> bool:
        if self.cls.__module__.startswith("pathlib"):  # `Path` makes instances of subclasses
            return isinstance(value, self.cls)
        return type(value) is self.cls

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if self.holds(value):
            return value
        if self.cls is Raw:
            return Raw(attempt(at, _pack, value))
        if isinstance(value, (*_ARRAYS, dict)):
            raise mismatch(self.name, value, at)
        try:
            return convert(value, self.cls, at)
        except Unfit:
            if type(value) in ATOMS:  # msgspec says more, such as what is wrong with a date
                raise
            raise mismatch(self.name, value, at) from None


def _plain_base(value: object) -> object:
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"a {type(value).__name__} cannot be converted")


_pack: Final = msgpack.Encoder(enc_hook=_plain_base).encode


def convert(value: object, annotation: Any, at: Place) -> Any:
    try:
        return msgpack.decode(_pack(value), type=annotation)
    except (*PACK_ERRORS, MsgspecError) as error:
        raise Unfit(error, at) from None


class OneOf(Expected):
    """A `Literal`."""

    def __init__(self, values: tuple[Any, ...], enums: Sequence[Expected]) -> None:
        self.values = values
        self.name = " | ".join(map(repr, values))
        self._enums = enums
        self.texts = frozenset(each for each in values if type(each) is str)

    @property
    def options(self) -> Sequence[Expected]:
        return (self, *self._enums)

    def holds(self, value: object) -> bool:
        if type(value) is str:
            return value in self.texts
        return any(type(value) is type(each) and value == each for each in self.values)

    fits = holds

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if self.holds(value):
            return value
        for each in self.values:
            plain = getattr(each, "value", each)  # an enum's member may be given by its value
            if type(value) is type(plain) and value == plain:
                return each
        raise Unfit(f"Expected {self.name[:300]}, got {value!r:.80}", at)


class Items(Expected):
    """A list, set or the like, or a tuple of any length."""

    def __init__(self, cls: type, item: Expected) -> None:
        self.cls, self.item, self.name = cls, item, cls.__name__
        self._held = {each for each in _ARRAYS if issubclass(each, cls)}

    def fits(self, value: Any) -> bool:
        return type(value) in self._held and (not value or self.item.all_fit(value))

    def holds(self, value: object) -> bool:
        return isinstance(value, self.cls) and isinstance(value, _ARRAYS)

    def children(self) -> Iterable[Expected]:
        return (self.item,)

    def part(self, step: object) -> Expected | None:
        return self.item if isinstance(step, int) else None

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if not isinstance(value, _ARRAYS):
            raise mismatch(self.name, value, at)
        items = value
        if not self.item.all_fit(value):
            check = self.item.check
            items = [check(item, (at, index), reading) for index, item in enumerate(value)]
            if all(map(is_, items, value)):
                items = value
        if not self.holds(value):
            made = attempt(at, SEQUENCES[self.cls], items)
            if len(made) < len(items):
                reading.trim(at, "class", f"its repeated items are dropped by a {self.name}")
            return made
        if items is value:
            return value
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)


class Apart(Items):
    """A `Detached` collection, which is also made from a list of its items."""

    def __init__(self, kind: type[Detached[Any]], annotation: Any, item: Expected) -> None:
        super().__init__(list, item)
        self.kind, self.item_annotation, self._held = kind, annotation, set()

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if not reading.detached or at is None or at[0] is not None:
            raise Unfit(MISPLACED, at)
        if isinstance(value, self.kind):
            return value
        return attempt(at, self.kind.from_items, super().check(value, at, reading))


class Row(Expected):
    """A tuple of a fixed length."""

    name = "tuple"

    def __init__(self, items: Sequence[Expected]) -> None:
        self.items = items

    def fits(self, value: Any) -> bool:
        shaped = type(value) is tuple and len(value) == len(self.items)
        return shaped and all(each.fits(item) for each, item in zip(self.items, value, strict=True))

    def all_fit(self, values: Iterable[Any]) -> bool:
        shaped = {tuple}.issuperset(map(type, values)) and {len(self.items)} >= {*map(len, values)}
        columns = zip(self.items, zip(*values, strict=True), strict=False) if shaped else ()
        return shaped and all(each.all_fit(column) for each, column in columns)

    def holds(self, value: object) -> bool:
        return isinstance(value, tuple) and len(value) == len(self.items)

    def children(self) -> Iterable[Expected]:
        return self.items

    def part(self, step: object) -> Expected | None:
        return self.items[step] if isinstance(step, int) and step < len(self.items) else None

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if not isinstance(value, _ARRAYS):
            raise mismatch("tuple", value, at)
        if len(value) != len(self.items):
            raise Unfit(f"Expected {len(self.items)} items, got {len(value)}", at)
        items = [
            it.check(item, (at, i), reading)
            for i, (it, item) in enumerate(zip(self.items, value, strict=True))
        ]
        return value if isinstance(value, tuple) and all(map(is_, items, value)) else tuple(items)


class Entries(Expected):
    """A mapping."""

    def __init__(self, cls: type, key: Expected, value: Expected) -> None:
        self.cls, self.key, self.value, self.name = cls, key, value, cls.__name__
        self._held = dict if issubclass(dict, cls) else None

    def fits(self, value: Any) -> bool:
        return type(value) is self._held and (
            not value or (self.key.all_fit(value) and self.value.all_fit(value.values()))
        )

    def holds(self, value: object) -> bool:
        return isinstance(value, self.cls) and isinstance(value, dict)

    def children(self) -> Iterable[Expected]:
        return (self.key, self.value)

    def part(self, step: object) -> Expected | None:
        return self.key if step is KEY else self.value if isinstance(step, tuple) else None

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        if not isinstance(value, dict):
            raise mismatch(self.name, value, at)
        if not (self.key.all_fit(value) and self.value.all_fit(value.values())):
            checked = {}
            for key, item in value.items():
                here = (at, (key,))
                checked[self.key.check(key, here, reading)] = self.value.check(item, here, reading)
            if len(checked) != len(value):
                raise Unfit(f"two of its keys are the same `{self.key.name}`", at)
            if not all(map(is_, [*checked, *checked.values()], [*value, *value.values()])):
                value = value.copy()  # since a union may go on to try it against another member
                value.clear()
                for key, item in checked.items():
                    value[key] = item
        if self.holds(value):
            return value
        return defaultdict(None, value) if self.cls is defaultdict else MAPPINGS[self.cls](value)


class Wrapped(Expected):
    """Stands for another annotation, which is worked out when first needed since it may recur."""

    def __init__(self, name: str, make: Callable[[], Expected]) -> None:
        self.name = name
        self._make = make

    @cached_property
    def inner(self) -> Expected:
        return self._make()

    @property
    def options(self) -> Sequence[Expected]:
        return self.inner.options

    def fits(self, value: Any) -> bool:
        return type(value) in self.inner.exact  # no deeper, since it may recur

    def holds(self, value: object) -> bool:
        return self.inner.holds(value)

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        return self.inner.check(value, at, reading)


class Constrained(Wrapped):
    """An `Annotated` with msgspec's or pydantic's checks. They may refuse a value that is of the
    right type, but not change it."""

    def __init__(self, inner: Expected, annotation: Any, limits: list[Meta], checks: list[Any]):
        super().__init__(inner.name, lambda: inner)
        self._annotation, self._limits, self._checks = annotation, limits, checks

    @cached_property
    def _validate(self) -> Callable[[Any], Any]:
        return models.validator_of(Annotated[(self._annotation, *self._checks)], any_class=True)

    def fits(self, value: Any) -> bool:
        return False

    def check(self, value: Any, at: Place, reading: Reading) -> Any:
        try:
            checked = value if self.inner.fits(value) else self.inner.check(value, at, reading)
        except Unfit:
            if not any(hasattr(check, "func") for check in self._checks):
                raise
            return attempt(at, lambda: self._validate(value))  # a validator may convert it
        if self._checks:
            attempt(at, lambda: self._validate(checked))
        if self._limits and checked is not None:
            stand_in = checked
            if isinstance(checked, (*_ARRAYS, dict)):  # only its length is limited
                stand_in = [None] * len(checked)
            convert(stand_in, Annotated[(type(stand_in), *self._limits)], at)
        return checked
