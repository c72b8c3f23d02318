"""What writing and reading share: places in a value, refusals, trims, and the hooks for refs."""

from collections.abc import Callable
from typing import Any, Final, Literal, NamedTuple, Protocol, TypeAlias

from unknot.core.log import text_of

Place: TypeAlias = "tuple[Place, str | int | tuple[object]] | None"
"""A path as a linked list, cheap to extend. A step is a field, an index or a 1-tuple of a key."""

Loss: TypeAlias = Literal["field", "class", "name", "withheld", "private", "changed"]

_MAX_TEXT: Final = 1000
_MAX_STEP: Final = 80


def spell(at: Place, *, general: bool = False) -> str:
    """`$.lines[2].price`, or with `general`, `$.lines[].price`."""
    steps = []
    while at is not None:
        at, step = at
        if isinstance(step, str):
            steps.append(f".{step[:_MAX_STEP]}")
        elif general:
            steps.append("[]")
        else:
            steps.append(f"[{step if isinstance(step, int) else repr(step[0])[:_MAX_STEP]}]")
    return "$" + "".join(reversed(steps))


class Unfit(ValueError):
    """A value cannot be written, or does not fit its annotation. The message names the place."""

    def __init__(self, cause: object, at: Place = None) -> None:
        text = text_of(cause)[:_MAX_TEXT]
        if at is not None:
            text += f" - at `{spell(at)[-_MAX_TEXT:]}`"
        super().__init__(text.encode(errors="replace").decode())


class UnknownType(Unfit):
    """The writer has no form for it. A model may still know how to write the field."""


class TooMany(Unfit):
    """A value has more items than its caller wants to have written at once."""


class Trim(NamedTuple):
    """Something that was sent and did not arrive."""

    place: str
    """Without indexes or keys, so that it is the same for each item of a collection."""
    loss: Loss
    """An unknown `field`; a `class` that arrived as its base or as plain data; a class that arrived
    under another `name`; what the sender's class `withheld` or keeps `private`; or a field that the
    receiver's validation `changed`."""
    reason: str


class Refs(Protocol):
    """How refs to actors are taken apart and made."""

    def describe(self, value: object, /) -> tuple[str, list[str]] | None:
        """A ref's address and the names of its streams. None if `value` is not a ref."""

    def is_actor_type(self, cls: type, /) -> bool:
        """Whether a value annotated with `cls` is a ref."""

    def make(self, address: str, streams: list[str], cls: type | None, /) -> Any:
        """A ref, typed as `cls` if that is given. Raises `ValueError` for a bad address."""


class NoRefs:
    """The `Refs` of a place where no value is a ref."""

    def describe(self, value: object, /) -> None:
        return None

    def is_actor_type(self, cls: type, /) -> bool:
        return False

    def make(self, address: str, streams: list[str], cls: type | None, /) -> Any:
        raise ValueError(f"a ref to {address[:_MAX_STEP]} cannot be read here")


NO_REFS: Final[Refs] = NoRefs()


class Reading:
    """One value's decoding. It collects the trims, which count only if the value is accepted."""

    __slots__ = ("detached", "refs", "tried", "trims")

    MAX_TRIMS: Final = 256

    def __init__(self, refs: Refs, detached: bool, tried: dict[Any, Any]) -> None:
        self.refs, self.detached = refs, detached
        self.tried = tried
        """What each union made of each container. It keeps nested unions to linear time."""
        self.trims: dict[tuple[str, Loss], Trim] = {}

    def trial(self) -> "Reading":
        """For trying one member of a union, whose trims count only if it is chosen."""
        return Reading(self.refs, self.detached, self.tried)

    def trim(self, at: Place, loss: Loss, reason: str) -> None:
        self.add(Trim(spell(at, general=True), loss, reason))

    def add(self, trim: Trim) -> None:
        # Past the bound, a new kind of loss is still kept: strict reading must not miss one.
        place = trim.place if len(self.trims) < self.MAX_TRIMS else ""
        self.trims.setdefault((place, trim.loss), trim)


def attempt(at: Place, function: Callable[..., Any], /, *args: Any) -> Any:
    """Run a user's validator, serializer or constructor, which may raise anything."""
    try:
        return function(*args)
    except Exception as error:
        raise refusal(error, at) from None


def refusal(error: Exception, at: Place) -> Exception:
    return error if isinstance(error, Unfit | RecursionError) else Unfit(error, at)


def mismatch(wanted: str, value: object, at: Place) -> Unfit:
    got = "None" if value is None else type(value).__name__
    return Unfit(f"Expected `{wanted}`, got `{got}`", at)
