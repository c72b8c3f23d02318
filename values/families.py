"""Which subclasses an annotation allows, and how classes are named to another process."""

import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Final, TypeVar

from unknot.values import models
from unknot.values.format import MAX_LINEAGE, full_name, short_name

_LIBRARIES: Final = sys.stdlib_module_names | {"msgspec", "pydantic", "typing_extensions"}


T = TypeVar("T")


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Only for mypy, which does not see that a class can be hashed."""
    return lru_cache(maxsize=4096)(function)


def is_root(cls: type) -> bool:
    """Whether naming `cls` is too general to allow its subclasses, as is `object` or `Struct`."""
    if getattr(cls, "__pydantic_root_model__", False) and models.origin_of(cls) is not cls:
        return False  # `RootModel[int]`
    module = sys.modules.get(cls.__module__)
    # A class that is made by a call may claim the module of the function that made it.
    declared = getattr(module, cls.__name__, None) is cls
    return declared and cls.__module__.partition(".")[0] in _LIBRARIES


@cached_by_class
def lineage_of(cls: type) -> tuple[str, ...]:
    bases = [base for base in cls.__mro__[1:] if not is_root(base)]
    return tuple(map(full_name, [cls, *bases]))[:MAX_LINEAGE]


def family_of(cls: type) -> list[type]:
    """`cls` and those of its subclasses, loaded already, that an annotation with it allows."""
    family = {cls: None}
    waiting = [] if is_root(cls) else [cls]
    while waiting:
        subclass: type
        for subclass in type.__subclasses__(waiting.pop()):
            if subclass not in family:
                family[subclass] = None
                waiting.append(subclass)
    return list(family)


def find_class(lineage: Iterable[str], allowed: Iterable[type]) -> type | None:
    """The nearest class of `lineage` that is one of `allowed` or a loaded subclass of one."""
    family = {full_name(cls): cls for each in allowed for cls in family_of(each)}
    for name in lineage:
        namesakes = [cls for full, cls in family.items() if short_name(full) == short_name(name)]
        if name in family or len(namesakes) == 1:
            return family.get(name, namesakes[0])
    return None
