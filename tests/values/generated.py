"""Seeded annotations, each with a way to draw its values."""

import dataclasses
import datetime as dt
import enum
import itertools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, Union
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
from typing_extensions import TypedDict

ZONES = [
    None,
    dt.UTC,
    dt.timezone(dt.timedelta(hours=-5)),
    dt.timezone(dt.timedelta(hours=5, minutes=45), "NPT"),
    ZoneInfo("America/New_York"),
]
EDGES = [-(2**63) - 1, -(2**63), 2**64 - 1, 2**64, 10**40]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Rank(enum.Enum):
    """Its values are those of other enums, and of plain data."""

    FIRST = 1
    RED = "red"
    NONE = None
    PAIR = (1, "a")
    DAY = dt.timedelta(1)


class Answer(enum.Enum):
    YES = True
    NO = False


class Kind(NamedTuple):
    annotation: Any
    draw: Callable[[], Any]


class Generator:
    def __init__(self, random):
        self.random = random
        self._numbers = itertools.count()

    def kind(self, depth, *, in_model=False):
        if depth == 0:
            return self.scalar()
        make = self.random.choice([self.collection, self.union, self.record, self.record])
        return make(depth - 1, in_model)

    def scalar(self, *, standard=False):
        random = self.random
        draws = {
            int: lambda: random.choice([0, 1, *EDGES, random.randrange(1000)]),
            float: lambda: random.choice([1.0, float("inf"), random.random()]),
            bool: lambda: random.random() < 0.5,
            str: lambda: random.choice(["", "red", "1", "2026-01-01", "ünï\0", "plain"]),
            bytes: lambda: random.choice([b"text", b"\x89PNG", random.randbytes(3)]),
            Decimal: lambda: Decimal(random.choice(["1", "1.50", "-1E+30"])),
            UUID: lambda: UUID(int=random.getrandbits(128)),
            dt.date: lambda: dt.date.fromordinal(random.randrange(1, 800_000)),
            dt.time: lambda: dt.time(23, 5, 1, 7, random.choice(ZONES[:4])),
            dt.timedelta: lambda: dt.timedelta(random.randrange(-9, 9), 5, 1),
            # This hour comes twice in New York.
            dt.datetime: lambda: dt.datetime(
                2026, 11, 1, 1, 30, tzinfo=random.choice(ZONES), fold=random.randrange(2)
            ),
            PurePosixPath: lambda: PurePosixPath("a/b"),
        }
        if not standard:
            alike = [*Rank, *Level, *Colour, *Answer, "red", 1, None]
            mixed = Rank | Level | Colour | Answer | str | int | None
            draws |= {
                mixed: lambda: random.choice(alike),
                frozenset[mixed]: lambda: frozenset(random.sample(alike, 6)),
                dict[mixed, int]: lambda: dict.fromkeys(random.sample(alike, 6), 0),
                Colour: lambda: random.choice(list(Colour)),
                Level: lambda: random.choice(list(Level)),
                Literal["a", 7]: lambda: random.choice(["a", 7]),
                Any: lambda: self.untyped(2),
            }
        return Kind(*random.choice(list(draws.items())))

    def untyped(self, depth):
        if depth == 0 or self.random.random() < 0.4:
            return self.scalar(standard=True).draw()
        items = [self.untyped(depth - 1) for _ in range(self.random.randrange(3))]
        return self.random.choice([list, tuple, lambda x: dict(enumerate(x))])(items)

    def several(self, kind):
        return [kind.draw() for _ in range(self.random.randrange(3))]

    def collection(self, depth, in_model):
        item, key = self.kind(depth, in_model=in_model), self.scalar(standard=True)
        it, several = item.annotation, self.several

        def entries():
            return {key.draw(): value for value in several(item)}

        return self.random.choice(
            [
                Kind(list[it], lambda: several(item)),
                Kind(tuple[it, ...], lambda: tuple(several(item))),
                Kind(tuple[it, key.annotation], lambda: (item.draw(), key.draw())),
                Kind(Sequence[it], lambda: self.random.choice([list, tuple])(several(item))),
                Kind(deque[it], lambda: deque(several(item))),
                Kind(frozenset[key.annotation], lambda: frozenset(several(key))),
                Kind(dict[key.annotation, it], entries),
                Kind(Mapping[key.annotation, it], entries),
                Kind(OrderedDict[key.annotation, it], lambda: OrderedDict(entries())),
            ]
        )

    def union(self, depth, in_model):
        if self.random.random() < 0.5:  # records that only their class tells apart
            fields = self.fields(depth, True)
            members = [self.record(depth, in_model, fields) for _ in range(2)]
        else:
            members = [self.kind(depth, in_model=in_model), self.scalar(standard=True)]
        members.append(Kind(None, lambda: None))
        annotation = Union[tuple(member.annotation for member in members)]  # noqa: UP007
        return Kind(annotation, lambda: self.random.choice(members).draw())

    def fields(self, depth, in_model):
        count = self.random.randrange(1, 3)
        return {
            f"f{next(self._numbers)}": self.kind(self.random.randint(0, depth), in_model=in_model)
            for _ in range(count)
        }

    def record(self, depth, in_model, fields=None):
        styles = ["dataclass", "model", "pydantic dataclass"]
        if fields is None:
            styles += ["typed dict", "named tuple"]
        style = self.random.choice(styles if in_model else [*styles, "struct", "array struct"])
        in_model = in_model or style in ("model", "pydantic dataclass")
        fields = fields or self.fields(depth, in_model)
        family = [(self.define(style, fields, None), fields)]
        while style not in ("typed dict", "named tuple") and self.random.random() < 0.4:
            base, inherited = self.random.choice(family)
            own = self.fields(depth, in_model) if self.random.random() < 0.7 else {}
            family.append((self.define(style, own, base), inherited | own))

        def draw():
            cls, kinds = self.random.choice(family)
            values = {name: kind.draw() for name, kind in kinds.items()}
            if style == "model" and self.random.random() < 0.5:
                values["note"] = self.random.choice([None, "set"])
            return cls(**values)

        return Kind(family[0][0], draw)

    def define(self, style, fields, base):
        name, bases = f"Record{next(self._numbers)}", (base,) if base else ()
        pairs = [(key, kind.annotation) for key, kind in fields.items()]
        if style == "typed dict":
            return TypedDict(name, dict(pairs))
        if style == "named tuple":
            return NamedTuple(name, pairs)
        if style == "model":
            declared = {key: (annotation, ...) for key, annotation in pairs}
            return pydantic.create_model(name, __base__=base, note=(str | None, None), **declared)
        if style.endswith("struct"):
            return msgspec.defstruct(
                name, pairs, bases=bases or None, array_like=style != "struct", rename="upper"
            )
        body = {"__annotations__": dict(pairs), "__module__": __name__}
        cls = types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))
        return (dataclasses if style == "dataclass" else pydantic.dataclasses).dataclass(cls)


def portrait(value):
    """All that can be told about a value, including what `==` overlooks."""
    if isinstance(value, pydantic.BaseModel):
        inside = [portrait(dict(value)), sorted(value.model_fields_set)]
    elif dataclasses.is_dataclass(value):
        inside = [portrait(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, msgspec.Struct):
        inside = portrait(msgspec.structs.astuple(value))
    elif isinstance(value, dict):
        inside = [(portrait(key), portrait(item)) for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        inside = sorted(map(repr, value))
    elif isinstance(value, list | tuple | deque):
        inside = [portrait(item) for item in value]
    else:
        inside = repr(value)
    return type(value), inside
