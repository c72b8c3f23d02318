"""Encoding a value, and decoding one by its annotation."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, Final

from msgspec import msgpack

from unknot.values import batch, format, hints, models
from unknot.values.context import NO_REFS, Loss, Reading, Refs, Trim, Unfit, refusal
from unknot.values.expected import ANYTHING, Apart, Unsupported
from unknot.values.families import is_root
from unknot.values.format import ATOMS, MAX_DEPTH, TOO_DEEP, check_depth, pack, pack_if_plain
from unknot.values.reader import Reader
from unknot.values.records import AppClass, expect, report_dropped
from unknot.values.verify import verify
from unknot.values.writer import Writer

_Losses = Collection[Loss]
_HARMLESS: Final[_Losses] = ("name", "private")
"""What strict reading lets pass. A class may be renamed, and private attributes are transient."""

_MARK: Final = format.MARK[0]


def encode(
    value: object,
    refs: Refs = NO_REFS,
    *,
    verbatim: bool = False,
    detached: bool = False,
    items: float = math.inf,
) -> bytes:
    """The bytes of `value`. Raises `Unfit`, which names the part that cannot be encoded.

    With `verbatim`, what an agent library's message holds is not turned into data (`messages`).
    Such bytes describe a value, and may not decode. With `detached`, a field of the root record
    may be `Detached`. It raises `TooMany` rather than walk more than that many `items`.
    """
    cls = type(value)
    try:
        if cls in ATOMS:
            try:
                return pack(value)
            except OverflowError:
                pass
        elif (cls is list or cls is dict) and (data := pack_if_plain(value)) is not None:
            return data
        return Writer(refs, verbatim, detached, items=items).document(value)
    except RecursionError:
        raise Unfit(TOO_DEEP) from None
    except Exception as error:  # a user's `__eq__` or `__iter__` may raise anything
        raise refusal(error, None) from None


class Codec:
    """Decodes values of one annotation. Make it once and keep it: it learns as it is used."""

    def __init__(self, annotation: Any, *, detached: bool = False) -> None:
        self._detached = detached
        self._annotation = annotation
        try:
            self._expected = expect(annotation)
        except Exception as error:
            self._expected = Unsupported(error)
        self._parts: list[Any] = []
        self._decode_plain: Callable[[bytes], Any] | None = None
        with suppress(Exception):  # msgspec lacks some annotations, such as `str | bytes`
            self._parts = list(hints.parts_of(annotation))
            self._use_msgspec_if_enough(annotation)

    def decode(
        self, data: bytes, refs: Refs = NO_REFS, trimmed: Callable[[Trim], None] | None = None
    ) -> Any:
        """The value in `data`. Raises `Unfit` if it does not fit the annotation.

        `trimmed` is told of each field or subclass that had to be dropped. Without it, reading is
        strict, and any such loss raises `Unfit`.
        """
        if self._decode_plain is not None and data and data[0] != _MARK:
            try:
                value = self._decode_plain(data)
            except Exception:
                pass  # the general way converts more, and words a refusal in the same way for all
            else:
                if self._unbounded and len(data) > MAX_DEPTH:
                    check_depth(value)
                return value
        return self._decode(data, refs, trimmed, _HARMLESS)

    def decode_all(self, datas: list[bytes], refs: Refs = NO_REFS) -> list[Any]:
        """As a strict `decode` of each, but quicker."""
        if len(datas) >= batch.MIN_BATCH and all(map(format.is_exact, datas)):
            with suppress(Exception):  # one by one, a refusal gets its place
                reading, exact = Reading(refs, self._detached, {}), self._expected.exact
                values = batch.read_all(datas, self._expected, reading)
                values = [it if type(it) in exact else self._check(it, reading) for it in values]
                if all(trim.loss in _HARMLESS for trim in reading.trims.values()):
                    return values
        return [self.decode(data, refs) for data in datas]

    def encode(self, value: object, refs: Refs = NO_REFS) -> bytes:
        """Like `encode`, but raises `Unfit` unless a strict `decode` would accept the bytes."""
        data = encode(value, refs, detached=self._detached)
        self.decode(data, refs)
        return data

    def from_plain(self, plain: object, refs: Refs = NO_REFS) -> Any:
        """The value for data such as `migrated` gives. An unknown field raises `Unfit`."""
        data = encode(plain, refs, detached=self._detached)
        return self._decode(data, refs, None, (*_HARMLESS, "class"))

    def verify(self, refs: Refs = NO_REFS) -> None:
        """Raise `Unfit` if the annotation names something that could never be decoded."""
        verify(self._expected, refs, self._detached)

    def _decode(
        self, data: bytes, refs: Refs, trimmed: Callable[[Trim], None] | None, harmless: _Losses
    ) -> Any:
        reading, was_changed = Reading(refs, self._detached, {}), False
        try:
            if data and data[0] == _MARK:
                value = Reader(format.open_document(data), reading).read(self._expected)
            else:
                value = msgpack.decode(data)
                if len(data) > MAX_DEPTH:
                    check_depth(value)
            if type(value) not in self._expected.exact:
                value = self._check(value, reading)
        except RecursionError:
            raise Unfit(TOO_DEEP) from None
        except Exception as error:  # a user's validator may raise anything
            raise refusal(error, None) from None
        for trim in reading.trims.values():
            if trimmed is not None:
                trimmed(trim)
            elif trim.loss == "changed":
                was_changed = True
            elif trim.loss not in harmless:
                raise Unfit(f"{trim.reason} - at `{trim.place}`")
        if was_changed:  # a validator may tidy what is stored, but must not compound at each load
            self._decode(encode(value, refs, detached=self._detached), refs, _refuse_change, ())
        return value

    def _check(self, given: Any, reading: Reading) -> Any:
        classes = (part for part in self._parts if isinstance(part, type))
        if self._validator is None or any(map(reading.refs.is_actor_type, classes)):
            return self._expected.check(given, None, reading)
        # pydantic goes second, since it changes values that fit: an `Iterable` becomes an iterator.
        if not self._has_validators:
            with suppress(Unfit):
                value = self._expected.check(given, None, trial := reading.trial())
                if not trial.trims:
                    return value
        value = self._validator(given)
        report_dropped(given, value, self._expected, None, reading)
        return value

    @cached_property
    def _validator(self) -> Callable[[Any], Any] | None:
        """pydantic can check an annotation that names a model, if it knows all of it."""
        named = list(filter(models.is_model, self._parts))
        if named and not any(map(is_root, named)):  # pydantic would make an empty `BaseModel`
            with suppress(Exception):
                self._has_validators = models.has_validators(self._annotation)
                return models.validator_of(self._annotation)
        return None

    def _use_msgspec_if_enough(self, annotation: Any) -> None:
        """It is, where there is no record whose unknown fields it would drop in silence."""
        found = list(self._expected.within(set()))
        if any(isinstance(part, AppClass | Apart | Unsupported) for part in found):
            return
        if not any(models.checks_in(self._parts)):
            self._unbounded = ANYTHING in found or any(map(hints.is_alias, self._parts))
            self._decode_plain = msgpack.Decoder(annotation).decode


def _refuse_change(trim: Trim) -> None:
    if trim.loss == "changed":
        raise Unfit(
            f"{trim.reason}, and would at each load (a validator or __post_init__ must leave its "
            f"own result alone) - at `{trim.place}`"
        )
