"""Annotations as `typing` spells them: aliases, type variables, and the hints of a class."""

import operator
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar, get_args, get_origin

Bindings = Mapping[Any, Any]
"""What each type variable stands for."""


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


def is_alias(annotation: Any) -> bool:
    """Whether it was made by a `type` statement, or by the class of typing_extensions."""
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def is_typed_dict(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def walk(annotation: Any, opens: Callable[[type], bool] = lambda _: False) -> Iterator[Any]:
    """The annotation, and all that is written in it: arguments, metadata and what aliases mean.

    It goes on into the fields of each class that `opens` accepts, and raises if one of those cannot
    be resolved. An alias or a class is entered once, so it may refer to itself.
    """
    pending, entered = [annotation], set()
    while pending:
        yield (node := pending.pop())
        pending += reversed(get_args(node))
        head = get_origin(node) or node
        if (is_alias(head) or (isinstance(head, type) and opens(head))) and head not in entered:
            entered.add(head)
            pending += [head.__value__] if is_alias(head) else _field_hints(head)


def parts_of(annotation: Any, opens: Callable[[type], bool] = lambda _: False) -> Iterator[Any]:
    """What `walk` finds, without arguments: `list` and then `int` for `list[int]`."""
    return (get_origin(node) or node for node in walk(annotation, opens))


def _field_hints(cls: type) -> list[Any]:
    names = {name: None for owner in cls.__mro__ for name in own_annotations(owner)}
    hints = (hint_of(cls, name, {}) for name in names)
    return [hint for hint in hints if get_origin(hint) is not typing.ClassVar]


def resolve(written: Any, module: str, local: Mapping[str, Any]) -> Any:
    """Evaluate the quoted parts of one of this process's own annotations."""
    return _evaluate(written, getattr(sys.modules.get(module), "__dict__", {}), local)


def _evaluate(written: Any, namespace: dict[str, Any], local: Mapping[str, Any]) -> Any:
    holder = types.SimpleNamespace(__annotations__={"it": written})
    return typing.get_type_hints(holder, namespace, dict(local), include_extras=True)["it"]


def expand_alias(annotation: Any) -> Any:
    alias = get_origin(annotation) or annotation
    value = resolve(alias.__value__, alias.__module__, {alias.__name__: alias})
    return substitute(value, dict(zip(alias.__type_params__, get_args(annotation), strict=False)))


def substitute(annotation: Any, bindings: Bindings) -> Any:
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ())
    if not bindings or not variables:
        return annotation
    if get_origin(annotation) is None and not hasattr(annotation, "__pydantic_generic_metadata__"):
        return annotation  # a generic class that is named without arguments
    return annotation[tuple(bindings.get(variable, variable) for variable in variables)]


def with_self(annotation: Any, cls: type) -> Any:
    """The annotation with `cls` wherever it says `Self`."""
    if annotation is typing.Self:
        return cls
    written = get_args(annotation)
    arguments = tuple(with_self(argument, cls) for argument in written)
    if all(map(operator.is_, arguments, written)):
        return annotation
    origin: Any = typing.Union if is_union(annotation) else get_origin(annotation)
    return origin[arguments if len(arguments) > 1 else arguments[0]]


def either_of(annotations: Sequence[Any]) -> Any:
    """`Box[A | B]` for `Box[A]` and `Box[B]`. The first, if they differ in any other way."""
    columns = [list(column) for column in zip(*map(get_args, annotations), strict=False)]
    if sum(column.count(column[0]) < len(column) for column in columns) != 1:
        return annotations[0]
    union: Any = typing.Union
    return get_origin(annotations[0])[tuple(union[tuple(column)] for column in columns)]


def meaning_of(variable: Any) -> Any:
    """What a type variable that nothing binds may hold."""
    if variable.__constraints__:
        return resolve(reduce(operator.or_, variable.__constraints__), variable.__module__, {})
    return resolve(variable.__bound__ or Any, variable.__module__, {})


def bindings_by_class(cls: type, annotated: Any) -> dict[type, Bindings]:
    """For `cls` and its generic bases. `annotated` is `cls` or a base, perhaps with arguments."""
    found: dict[type, Bindings] = {}

    def bind(generic: Any, outer: Bindings) -> None:
        if isinstance(origin := get_origin(generic), type):
            arguments = [substitute(argument, outer) for argument in get_args(generic)]
            pairs = zip(getattr(origin, "__parameters__", ()), arguments, strict=False)
            known = {key: value for key, value in pairs if not isinstance(value, TypeVar)}
            found[origin] = {**found.get(origin, {}), **known}

    bind(annotated, {})
    for each in cls.__mro__:
        for base in vars(each).get("__orig_bases__", ()):
            bind(base, found.get(each, {}))
    return found


def hint_of(cls: type, name: str, bindings: Mapping[type, Bindings]) -> Any:
    """One field's annotation, resolved alone so that a bad one spoils no other."""
    for owner in cls.__mro__:
        if name in (written := own_annotations(owner)):
            local = {key: value for key, value in vars(owner).items() if isinstance(value, type)}
            local |= {each.__name__: each for each in getattr(owner, "__type_params__", ())}
            hint = written[name]
            if isinstance(hint, str):  # only this form may say `Final[...]`
                hint = typing.ForwardRef(hint, is_argument=False, is_class=True)
            hint = resolve(hint, owner.__module__, {owner.__name__: owner, **local})
            if is_typed_dict(cls):  # it copies its bases' fields, and forgets the bases
                return substitute(hint, {k: v for b in bindings.values() for k, v in b.items()})
            return substitute(hint, bindings.get(owner, {}))
    return Any


def is_required(typed_dict: Any, key: str) -> bool:
    """`__required_keys__` misses a qualifier that is written in quotes."""
    for part in parts_of_field(typed_dict, key):
        if (name := getattr(part, "__name__", None)) in ("Required", "NotRequired"):
            return bool(name == "Required")
    # It may name something that is imported only for type checkers.
    written = getattr(own_annotations(typed_dict)[key], "__forward_arg__", "")
    return key in typed_dict.__required_keys__ and "NotRequired[" not in written


def parts_of_field(cls: type, name: str) -> list[Any]:
    try:
        return list(parts_of(hint_of(cls, name, {})))
    except Exception:  # it is reported if a value needs the field
        return []


def hint_in_method(cls: type, method: str, written: Any, namespace: dict[str, Any]) -> Any:
    """An annotation of a method, as it holds for `cls`. `namespace` is the method's globals."""
    owner = next((base for base in cls.__mro__ if method in vars(base)), cls)
    local = {**vars(owner), **vars(cls), owner.__name__: owner, cls.__name__: cls}
    local = {key: value for key, value in local.items() if isinstance(value, type)}
    for generic in (owner, getattr(owner, method, None)):
        local |= {each.__name__: each for each in getattr(generic, "__type_params__", ())}
    hint = _evaluate(written, namespace, local)
    return with_self(substitute(hint, bindings_by_class(cls, cls).get(owner, {})), cls)


def own_annotations(cls: type) -> Mapping[str, Any]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        return get_annotations(cls, format=Format.FORWARDREF)
    else:
        written = vars(cls).get("__annotations__")
        return written if isinstance(written, dict) else {}
