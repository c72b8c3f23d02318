"""Encoding a value, and decoding one by its annotation."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Final

from msgspec import DecodeError, msgpack

from unknot.values import hints, models
from unknot.values.context import NO_REFS, Loss, Reading, Refs, Trim, Unfit, refusal
from unknot.values.expected import ANYTHING, Apart, Unsupported
from unknot.values.families import is_root
from unknot.values.format import (
    ATOMS,
    MARK,
    MAX_DEPTH,
    TOO_DEEP,
    check_depth,
    open_document,
    pack,
    pack_if_plain,
)
from unknot.values.legacy import read_extension
from unknot.values.reader import Reader
from unknot.values.records import AppClass, expect, report_dropped
from unknot.values.verify import verify
from unknot.values.writer import Writer

_HARMLESS: Final[Collection[Loss]] = ("name", "private", "changed")
"""What strict reading lets pass. A class may be renamed, private attributes are transient, and a
new validator may tidy what is stored."""

_MARK: Final = MARK[0]


def encode(
    value: object, refs: Refs = NO_REFS, *, verbatim: bool = False, detached: bool = False
) -> bytes:
    """The bytes of `value`. Raises `Unfit`, which names the part that cannot be encoded.

    With `verbatim`, what an agent library's message holds is not turned into data (`messages`).
    Such bytes describe a value, and may not decode. With `detached`, a field of the root record
    may be `Detached`.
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
        return Writer(refs, verbatim, detached).document(value)
    except RecursionError:
        raise Unfit(TOO_DEEP) from None
    except Exception as error:  # a user's `__eq__` or `__iter__` may raise anything
        raise refusal(error, None) from None


class _HoldsRef(Exception):
    pass


def _stop_at_ref(code: int, data: memoryview) -> object:
    raise _HoldsRef


class Codec:
    """Decodes values of one annotation. Make it once and keep it: it learns as it is used."""

    def __init__(self, annotation: Any, *, detached: bool = False) -> None:
        self._detached = detached
        self._annotation = annotation
        try:
            self._expected = expect(annotation)
        except Exception as error:
            self._expected = Unsupported(error)
        self._decode_plain: Callable[[bytes], Any] | None = None
        self._unbounded = False
        with suppress(Exception):  # msgspec lacks some annotations, such as `str | bytes`
            self._use_msgspec_if_enough()

    def decode(
        self,
        data: bytes,
        refs: Refs = NO_REFS,
        trimmed: Callable[[Trim], None] | None = None,
        legacy: bool = False,
    ) -> Any:
        """The value in `data`. Raises `Unfit` if it does not fit the annotation.

        `trimmed` is told of each field or subclass that had to be dropped. Without it, reading is
        strict, and any such loss raises `Unfit`. `legacy` says that `encode_legacy` may have
        written the bytes, so that a dict in them may have been a model.
        """
        if self._decode_plain is not None and data and data[0] != _MARK:
            try:
                value = self._decode_plain(data)
            except Exception:
                pass  # the general way reads refs, and words a refusal in the same way for all
            else:
                if self._unbounded and len(data) > MAX_DEPTH:
                    check_depth(value)
                return value
        return self._decode(data, refs, trimmed, _HARMLESS, legacy)

    def encode(self, value: object, refs: Refs = NO_REFS) -> bytes:
        """Like `encode`, but raises `Unfit` unless a strict `decode` would accept the bytes."""
        data = encode(value, refs, detached=self._detached)
        self.decode(data, refs)
        return data

    def from_plain(self, plain: object, refs: Refs = NO_REFS) -> Any:
        """The value for data such as `migrated` gives. An unknown field raises `Unfit`."""
        return self._decode(
            encode(plain, refs, detached=self._detached), refs, None, (*_HARMLESS, "class")
        )

    def verify(self, refs: Refs = NO_REFS) -> None:
        """Raise `Unfit` if the annotation names something that could never be decoded."""
        verify(self._expected, refs, self._detached)

    def _decode(
        self,
        data: bytes,
        refs: Refs,
        trimmed: Callable[[Trim], None] | None,
        harmless: Collection[Loss],
        legacy: bool = False,
    ) -> Any:
        reading = Reading(refs, detached=self._detached)
        try:
            value = self._read(data, reading, legacy)
        except RecursionError:
            raise Unfit(TOO_DEEP) from None
        except Exception as error:  # a user's validator may raise anything
            raise refusal(error, None) from None
        for trim in reading.trims.values():
            if trimmed is not None:
                trimmed(trim)
            elif trim.loss not in harmless:
                raise Unfit(f"{trim.reason} - at `{trim.place}`")
        return value

    def _read(self, data: bytes, reading: Reading, legacy: bool = False) -> Any:
        if data[:1] == MARK:
            given = Reader(open_document(data), reading).read(self._expected)
        else:
            try:
                if len(data) > MAX_DEPTH:
                    check_depth(msgpack.decode(data, ext_hook=lambda code, data: None))
                given = msgpack.decode(data, ext_hook=partial(read_extension, reading.refs))
            except (TypeError, DecodeError) as error:
                if "hashable" not in str(error):
                    raise
                # Release 0.1.0 sends a record that is a dict's key as a map, which needs a type.
                return self._read(encode(msgpack.decode(data, type=self._annotation)), reading)
        if (
            (self._expected.fits(given)
            and not self._has_validators)
            or type(given) in self._expected.exact
        ):
            return given
        if (validate := self._validate_with_pydantic(reading.refs)) is None:
            return self._expected.check(given, None, reading)
        # pydantic goes second, since it changes values that fit: an `Iterable` becomes an iterator.
        if not (legacy or self._has_validators):
            with suppress(Unfit):
                value = self._expected.check(given, None, trial := reading.trial())
                if not trial.trims:
                    return value
        value = validate(given)
        report_dropped(given, value, self._expected, None, reading)
        return value

    def _validate_with_pydantic(self, refs: Refs) -> Callable[[Any], Any] | None:
        """pydantic can check an annotation that names a model, if it knows all of it."""
        usable = self._validator is not None and not any(map(refs.is_actor_type, self._classes))
        return self._validator if usable else None

    @cached_property
    def _classes(self) -> list[type]:
        with suppress(Exception):
            return [part for part in hints.parts_of(self._annotation) if isinstance(part, type)]
        return []

    @cached_property
    def _has_validators(self) -> bool:
        return models.has_validators(self._annotation)

    @cached_property
    def _validator(self) -> Callable[[Any], Any] | None:
        named = list(filter(models.is_model, self._classes))
        if named and not any(map(is_root, named)):  # pydantic would make an empty `BaseModel`
            with suppress(Exception):
                return models.validator_of(self._annotation)
        return None

    def _use_msgspec_if_enough(self) -> None:
        """It is, where there is no record whose unknown fields it would drop in silence."""
        parts = list(self._expected.within(set()))
        if any(isinstance(part, AppClass | Apart | Unsupported) for part in parts):
            return
        if any(models.checks_in(hints.parts_of(self._annotation))):
            return
        recurs = any(map(hints.is_alias, hints.parts_of(self._annotation)))
        self._unbounded = recurs or ANYTHING in parts
        self._decode_plain = msgpack.Decoder(self._annotation, ext_hook=_stop_at_ref).decode
