"""Finds, with no value at hand, an annotation under which nothing could ever arrive."""

from contextlib import suppress
from enum import Enum
from typing import Any

from unknot.values import models
from unknot.values.context import Place, Refs, Unfit
from unknot.values.detached import MISPLACED
from unknot.values.expected import Apart, Expected, Unsupported
from unknot.values.families import family_of
from unknot.values.layouts import ModelLayout, layout_of
from unknot.values.records import AppClass, Record, records_in
from unknot.values.standard import WRAPPABLE


def verify(expected: Expected, refs: Refs, detached: bool) -> None:
    """Raises `Unfit`, which names the part."""
    try:
        roots = records_in(expected) if detached else []
        _refuse_detached(expected, None, set(roots))
        for root in roots:
            for key, field in root.fields.items():
                inside = field.item if isinstance(field, Apart) else field
                _refuse_detached(inside, (None, key), set())
                if inside is not field:
                    _verify(inside, refs, (None, key), set(), may_be_empty=False)
        _verify(expected, refs, None, set(), may_be_empty=False)
    except Unfit:
        raise
    except Exception as error:
        raise uncheckable(error) from None


def uncheckable(cause: object, at: Place = None) -> Unfit:
    return Unfit(Unsupported(cause).problem, at)


def _refuse_detached(expected: Expected, at: Place, seen: set[Any]) -> None:
    for part in expected.within(seen):
        if isinstance(part, Apart):
            raise Unfit(MISPLACED, at)
        with suppress(NameError):  # a model that is not fully defined
            if isinstance(part, AppClass) and (record := part.record) and record not in seen:
                seen.add(record)
                for key, field in record.fields.items():
                    _refuse_detached(field, (at, key), seen)


def _verify(expected: Expected, refs: Refs, at: Place, seen: set[Any], may_be_empty: bool) -> None:
    """`may_be_empty` allows a class that cannot cross, since its field may be None or empty."""
    for part in expected.within(seen):
        if isinstance(part, Unsupported):
            raise Unfit(part.problem, at)
        if not isinstance(part, AppClass) or refs.is_actor_type(part.cls):
            continue
        if (record := part.record) is None:
            if not may_be_empty:
                _require_buildable(part.cls, at)
        elif record not in seen:
            seen.add(record)
            for key, field in record.fields.items():
                if _is_needed(record, key, field):
                    is_optional = may_be_empty or _may_be_empty(record, key, field)
                    _verify(field, refs, (at, key), seen, is_optional)


def _may_be_empty(record: Record, key: str, field: Expected) -> bool:
    layout = record.layout
    has_default = key not in layout.required and not isinstance(field, AppClass)
    return has_default or key in layout.omittable or field.holds(None)


def _require_buildable(cls: type, at: Place) -> None:
    if models.is_secret(cls):
        raise uncheckable(f"a {cls.__name__} would arrive masked", at)
    if not any(map(_can_be_built, family_of(cls))):
        raise uncheckable(f"{cls.__name__} is too general, or is not a kind of record", at)


def _is_needed(record: Record, key: str, field: Expected) -> bool:
    """Whether the record can arrive only if this field's annotation can be checked here."""
    layout = record.layout
    if not layout.validates:  # an optional field, such as a callback, may always stay None
        return key in layout.required or len(field.options) == 1
    if not isinstance(layout, ModelLayout) or layout.has_own_form(key):
        return False
    # A model writes for itself any other class that pydantic knows, such as `Fraction`.
    if key not in layout.required or not isinstance(field, AppClass):
        return False
    return models.is_model(field.cls) or not models.knows(field.annotation)


def _can_be_built(cls: type) -> bool:
    if models.is_model(cls):
        return layout_of(cls) is not None
    return cls is not Enum and (
        issubclass(cls, (Enum, *WRAPPABLE)) or models.has_own_schema(cls) or bool(layout_of(cls))
    )
