"""Values as release 0.1.0 writes them, for a peer that cannot read the exact form."""

from typing import Any, Final

from msgspec import msgpack

from unknot.values.context import NO_REFS, Refs, Unfit, attempt
from unknot.values.format import TOO_DEEP
from unknot.values.models import is_model

_REF_CODE: Final = 1


def encode_legacy(value: object, refs: Refs = NO_REFS) -> bytes:
    """Bare msgpack, which keeps no class, zone or set of fields. Raises `Unfit`."""

    def lower(value: Any) -> object:
        if (ref := refs.describe(value)) is not None:
            return msgpack.Ext(_REF_CODE, msgpack.encode(ref))
        if is_model(type(value)):
            # By name, since a field's alias for writing need not be one that it is read by.
            return value.model_dump(mode="json", by_alias=False, round_trip=True)
        return as_plain_data(value)

    try:
        data: bytes = attempt(None, msgpack.Encoder(enc_hook=lower).encode, value)
    except RecursionError:
        raise Unfit(TOO_DEEP) from None
    return data


def read_extension(refs: Refs, code: int, data: memoryview) -> object:
    if code != _REF_CODE:
        raise ValueError(f"unknown msgpack extension {code}")
    return refs.make(*msgpack.decode(data, type=tuple[str, list[str]]), None)


def as_plain_data(value: object) -> object:
    """The `str`, `int` or `float` in an instance of a subclass. Raises `TypeError` for all else."""
    for plain in (str, int, float):  # the `text` of a LangChain message is of a subclass
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(cannot_encode(value))


def cannot_encode(value: object) -> str:
    return (
        f"a value of type {type(value).__name__} cannot be encoded: "
        "send plain data, a dataclass, a msgspec Struct, a pydantic model or a ref"
    )
