"""What is stored of a run besides its call. These are stored, so fields may only be appended."""

import hashlib
from typing import Any, Final, Literal

from msgspec import Struct, msgpack

from unknot.values import Refs, outline

EndState = Literal["done", "failed", "cancelled", "withdrawn"]
"""A withdrawn run never started, since its only caller left. Its id is free again."""


class _Record(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Outcome(_Record, tag=0):
    """How a step or a wait ended.

    It was `left` if the handler's own code cancelled it, and `cancelled` if the run's owner did.
    """

    key: str
    name: str
    digest: bytes
    """Of a step's arguments. A wait has none."""
    began: float
    ended: float
    kind: Literal["value", "error", "cancelled", "left", "timeout"]
    data: bytes = b""
    signal: str = ""
    """The id of the signal that a wait took."""


class Timer(_Record, tag=1):
    """When the wait with this key ends."""

    key: str
    until: float


class Signal(_Record, tag=2):
    id: str
    name: str
    sent: float
    data: bytes


class CancelAsked(_Record, tag=3):
    id: str


class Spent(_Record, tag=4):
    """How much of the run's own budget has gone in all, as a fraction's text."""

    total: str


Record = Outcome | Timer | Signal | CancelAsked | Spent


class Item(_Record, tag=0):
    """An entry of the feed. `step` is the key of the step that emitted it, if one did."""

    data: bytes
    step: str = ""


class Retraction(_Record, tag=1):
    """An entry of the feed which takes back these earlier ones, since their step runs again."""

    offsets: list[int]


class Ending(_Record):
    """The reply in an ended run's receipt."""

    method: str
    state: EndState
    data: bytes
    """The result or the exception."""
    items: int = 0
    """The length of its feed."""
    retracted: list[int] = []


pack: Final = msgpack.Encoder().encode
read_record: Final = msgpack.Decoder(Record).decode
read_item: Final = msgpack.Decoder(Item | Retraction).decode
read_ending: Final = msgpack.Decoder(Ending).decode


def digest_of(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def digest_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], refs: Refs) -> bytes:
    """An argument that is no value, such as a client or a function, counts only by its class."""

    def describe(value: object) -> Any:
        try:
            return outline(value, Any, refs, lean=True)
        except Exception:
            return type(value).__name__

    named = {name: describe(kwargs[name]) for name in sorted(kwargs)}
    return digest_of(pack([[describe(each) for each in args], named]))
