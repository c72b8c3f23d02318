"""What the codec builds, drops and refuses."""

import abc
import datetime as dt
import enum
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field, make_dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypeAliasType

from tests.values.generated import Colour, portrait
from unknot.values import (
    NO_REFS,
    Codec,
    Unfit,
    encode,
    is_exact,
    migrated,
    to_json,
)

T = TypeVar("T")


@dataclass
class Tool:
    name: str


@dataclass
class Search(Tool):
    site: str = ""


class Step(BaseModel):
    name: str


class Refund(Step):
    cents: int


class Approve(BaseModel):
    order: int


class Reject(BaseModel):
    order: int


class Plan(BaseModel):
    steps: list[Step] = []
    id: UUID = Field(default_factory=uuid4)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


@dataclass(frozen=True, slots=True)
class Square(Shape):
    side: int

    def area(self):
        return self.side**2


@dataclass
class Box(Generic[T]):
    item: T


class ToolBox(Box[Tool]):
    pass


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Tally:
    start: InitVar[int] = 0
    children: "list[Tally]" = field(default_factory=list)
    count: int = 0

    def __post_init__(self, start):
        self.count += start


@dataclass
class Ticket:
    id: UUID = field(init=False)

    def __post_init__(self):
        self.id = uuid4()


@attrs.define
class Pet:
    legs: int = attrs.field(validator=attrs.validators.ge(0))
    toys: list[Tool] = attrs.Factory(list)


class Cat(msgspec.Struct, tag=True):
    lives: int | msgspec.UnsetType = msgspec.UNSET


class Dog(msgspec.Struct, tag=True):
    pass


class Patch(TypedDict):
    tool: Tool
    note: NotRequired[str]


class Email(str):
    pass


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Formats(BaseModel):
    """Fields that their model writes in a form of its own."""

    blob: pydantic.Base64Bytes
    parsed: pydantic.Json[list[int]]
    url: pydantic.HttpUrl
    tags: Annotated[
        list[str],
        pydantic.BeforeValidator(lambda text: text.split(",")),
        pydantic.PlainSerializer(",".join),
    ]
    price: Annotated[Decimal, pydantic.PlainSerializer(float, when_used="json")]
    step: Step


class OneOf(BaseModel):
    a: int = None
    b: int | None = None

    @pydantic.model_validator(mode="after")
    def one_is_given(self):
        assert len(self.model_fields_set) == 1
        return self


class Pair(BaseModel):
    left: int
    right: int

    @pydantic.model_serializer
    def as_text(self):
        return f"{self.left}/{self.right}"

    @pydantic.model_validator(mode="before")
    @classmethod
    def from_text(cls, data):
        if isinstance(data, str):
            return dict(zip(["left", "right"], data.split("/"), strict=True))
        return data


class Stamped(BaseModel):
    when: dt.datetime
    step: Step

    @pydantic.field_serializer("when")
    def as_text(self, when):
        return when.isoformat()

    @pydantic.model_serializer(mode="wrap")
    def with_version(self, usual):
        return usual(self)


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class OwnInit(BaseModel):
    size: int = Field(0, alias="Size")

    def __init__(self, **fields):
        super().__init__(**fields)


class Terse(Plan):
    note: str | None = None

    def model_dump(self, **options):
        return super().model_dump(**options | {"exclude_none": True})


class Left(TypedDict):
    next: "Left | Right"


class Right(TypedDict):
    next: "Left | Right"


def linked(depth):
    return {"next": linked(depth - 1)} if depth else 0


Steps = pydantic.RootModel[list[Step]]
Tree = TypeAliasType("Tree", "dict[str, Tree] | Tool")
REFUND = Refund(name="r", cents=5)
SEARCH = Search("web", "example.org")


def read(annotation, data):
    trims = []
    value = Codec(annotation).decode(data, trimmed=trims.append)
    return value, [(trim.place, trim.loss) for trim in trims]


def elsewhere(data, **names):
    """The bytes as if the sender's classes had other names."""
    for old, new in names.items():
        assert len(old) == len(new)
        data = data.replace(old.encode(), new.encode())
    return data


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Plan, Plan(steps=[REFUND])),
        (Approve | Reject, Reject(order=1)),
        (Shape, Square(2)),
        (dict[Square, int], {Square(2): 1}),
        (Box[Tool], Box(SEARCH)),
        (Box[Tool], ToolBox(SEARCH)),
        (Page[Step], Page[Step](items=[REFUND])),
        (Steps, Steps([REFUND])),
        (Tree, {"a": {"b": SEARCH}}),
        (Tally, Tally(1, [Tally()])),
        (Ticket, Ticket()),
        (Pet, Pet(4, [SEARCH])),
        (list[Cat | Dog], [Cat(), Cat(9), Dog()]),
        (Patch, {"tool": SEARCH}),
        (Step | Dog, Dog()),
        (Email, Email("a@example.org")),
        (Access, Access.READ | Access.WRITE),
        (Literal[Colour.RED] | str, Colour.RED),
        (NewType("Name", Tool), SEARCH),
        (str | bytes | UUID, b"text"),
        (list[int] | list[float], [1.0]),
        (float | int, 1),
        (list[Step | dict], [{"name": "a"}, REFUND]),
        (Stamped, Stamped(when=dt.datetime.now(ZoneInfo("Europe/Oslo")), step=REFUND)),
        (Swapped, Swapped(a=1, b=2)),
        (OwnInit, OwnInit(Size=3)),
        (Annotated[Box[Step], msgspec.Meta(description="a box")], Box(REFUND)),
        (list[float] | list[int], [1]),
        (Terse, Terse(steps=[REFUND])),
        (list[tuple[int, str]], [(1, "a"), (2, "b")]),
        (Any, [(1, "a"), ()]),
        (Path, Path("a/b")),
        (defaultdict[str, list[Tool]], defaultdict(list, a=[SEARCH])),
        (Counter[Colour], Counter({Colour.RED: 2})),
        (Any, {(1, 2): {Decimal("1.0")}, "b": bytearray(b"x"), "c": 1j}),
        (OneOf, OneOf(b=None)),
        (Pair, Pair(left=1, right=2)),
        (Annotated[list[Tool], msgspec.Meta(max_length=1)], [SEARCH]),
        (
            Formats,
            Formats(
                blob=b"iVBORw==",
                parsed="[1]",
                url="https://example.org",
                tags="a,b",
                price=Decimal("0.10000000000000000001"),
                step=REFUND,
            ),
        ),
    ],
    ids=lambda each: str(each)[-30:] if isinstance(each, type) else "",
)
def test_a_value_comes_back_the_same(annotation, value):
    Codec(annotation).verify()
    arrived, trims = read(annotation, encode(value))
    assert (arrived, portrait(arrived), trims) == (value, portrait(value), [])


@pytest.mark.parametrize(
    ("annotation", "sent", "arrives"),
    [
        (Tool, {"name": "a"}, Tool("a")),
        (Tool | Square, {"side": 1}, Square(1)),
        (Cat | Dog, {"type": "Dog"}, Dog()),
        (Step, {"name": "a"}, Step(name="a")),
        (list[float], (1, 2), [1.0, 2.0]),
        (tuple[Tool, ...], [SEARCH], (SEARCH,)),
        (dt.date | None, "2026-01-02", dt.date(2026, 1, 2)),
        (str, UUID(int=0), str(UUID(int=0))),
        (Colour, "red", Colour.RED),
        (str, Email("a"), "a"),
        (list[str | None], [Colour.RED], ["red"]),
    ],
)
def test_a_value_of_another_type_is_converted_to_the_annotated_one(annotation, sent, arrives):
    arrived, trims = read(annotation, encode(sent))
    assert (portrait(arrived), trims) == (portrait(arrives), [])


def test_a_dict_stays_one_where_the_annotation_takes_a_model_too():
    assert Codec(Step | dict).decode(encode({"name": "a"})) == {"name": "a"}


def test_plain_data_is_bare_msgpack():
    value = {"a": [1, 2.0, None, b"x", {1: True}]}
    assert encode(value) == msgspec.msgpack.encode(value)
    assert is_exact(encode({"a": [{1: ()}]}))


@pytest.mark.parametrize(
    ("annotation", "data", "arrives", "trims"),
    [
        (
            list[Tool],
            elsewhere(encode([SEARCH, SEARCH]), Search="Lookup"),
            [Tool("web")] * 2,
            [("$[].site", "field")],
        ),
        (
            Box[Tool],
            elsewhere(encode(ToolBox(SEARCH)), ToolBox="ToolBag"),
            Box(SEARCH),
            [("$", "class")],
        ),
        (Step, elsewhere(encode(REFUND), Refund="Rebate"), Step(name="r"), [("$.cents", "field")]),
        (Tool, elsewhere(encode(SEARCH), site="page"), Search("web"), [("$.page", "field")]),
        (Tool, encode(vars(SEARCH)), Tool("web"), [("$.site", "field")]),
        (
            Page[Step],
            encode({"items": [{"name": "a", "new": 1}]}),
            Page[Step](items=[Step(name="a")]),
            [("$.items[].new", "field")],
        ),
        (Patch, encode({"tool": SEARCH, "new": 1}), {"tool": SEARCH}, [("$.new", "field")]),
        (Any, encode([Tool("a")]), [{"name": "a"}], [("$[]", "class")]),
        (object, encode(REFUND), {"name": "r", "cents": 5}, [("$", "class")]),
        (Any, encode(Email("a")), "a", [("$", "class")]),
        (Approve | Reject, encode({"order": 1}), Approve(order=1), [("$", "class")]),
    ],
)
def test_a_loss_is_reported_or_in_strict_reading_refused(annotation, data, arrives, trims):
    assert read(annotation, data) == (arrives, trims)
    with pytest.raises(Unfit) as caught:
        Codec(annotation).decode(data)
    assert f"`{trims[0][0]}`" in str(caught.value)


def test_a_class_may_live_in_another_module_or_have_another_name():
    assert read(Tool, elsewhere(encode(SEARCH), test_codec="other_name")) == (SEARCH, [])
    renamed = elsewhere(encode(Tool("a")), Tool="Tuul")
    assert read(Tool, renamed) == (Tool("a"), [("$", "name")])
    assert Codec(Tool).decode(renamed) == Tool("a")


class Login(BaseModel):
    password: pydantic.SecretStr
    card: Annotated[str, pydantic.PlainSerializer(lambda card: card[-2:])]
    session: str = Field("", exclude=True)
    _cache: str = ""


def test_what_a_model_withholds_is_not_sent_and_is_reported():
    login = Login(password="hunter2", card="12345678", session="cookie")
    login._cache = "cached"
    data = encode(login)
    assert not any(word in data for word in (b"hunter2", b"1234", b"cookie", b"cached"))
    places = [place for place, _ in read(Login, data)[1]]
    assert sorted(places) == ["$._cache", "$.card", "$.password", "$.session"]
    with pytest.raises(Unfit, match="excludes it"):
        Codec(Login).encode(login)


@pytest.mark.parametrize(
    "root", [BaseModel, msgspec.Struct, enum.Enum, abc.ABC, pydantic.RootModel]
)
@pytest.mark.parametrize("value", [REFUND, Dog(), Colour.RED, Square(1), Steps([])])
def test_a_root_does_not_allow_its_subclasses(root, value):
    try:
        arrived, _ = read(root, encode(value))
    except Unfit:
        return
    assert type(arrived) is not type(value)


def test_nothing_is_imported_and_no_other_class_is_made():
    made = []
    trap = make_dataclass("Trap", [("name", str)], namespace={"__post_init__": made.append})
    value = object.__new__(trap)
    value.name, trap.__module__ = "a", "this"
    assert read(Tool, encode(value))[0] == Tool("a")
    assert (made, "this" in sys.modules) == ([], False)


@pytest.mark.parametrize(
    ("annotation", "data", "cause"),
    [
        (
            list[Tool],
            encode([Tool("a"), Tool(1)]),
            r"Expected `str`, got `int` - at `\$\[1\].name`",
        ),
        (Box[Tool], encode(Box(Square(1))), r"missing required field `name` - at `\$.item`"),
        (
            Approve | Reject,
            elsewhere(encode(Reject(order=1)), Reject="Review"),
            "could be `Approve`",
        ),
        (Step, encode(Refund.model_construct(name="r", cents="many")), "cents"),
        (Pet, encode({"legs": -1}), "'legs' must be >= 0"),
        (Annotated[int, Field(gt=0)], encode(-5), "greater than 0"),
        (Box[Annotated[int, msgspec.Meta(gt=0)]], encode(Box(-5)), r">= 1 - at `\$.item`"),
        (list[tuple[int, str]], encode([(1, "a"), (2, 3)]), r"at `\$\[1\]\[1\]`"),
        (Left, encode(linked(60)), r"Expected `Left \| Right`"),
        (Page[BaseModel], encode(Page(items=[REFUND])), r"too general.*`\$.items\[0\]`"),
        (dt.date, encode(dt.datetime(2026, 1, 1)), "Expected `date`, got `datetime`"),
        (Any, b"\xc1\x03", "later release"),
        (Any, b"\x91" * 150 + b"\x90", "100 levels"),
        (Any, b"\xc1\x01\x92" + b"\x92\xa4list\x91" * 150 + b"\x01\x90", "100 levels"),
        (Any, b"\xc1\x01\x92\x92\xa9bytearray\xcf\x00\x00\x10\x00\x00\x00\x00\x00\x90", "bytes"),
    ],
    ids=lambda argument: "data" if isinstance(argument, bytes) else None,
)
def test_a_refusal_names_its_cause(annotation, data, cause):
    with pytest.raises(Unfit, match=cause):
        read(annotation, data)


def test_what_cannot_be_encoded_is_refused_with_its_place():
    loop = []
    loop += [loop] * 1000
    for value, cause in [
        ({"a": [1, Box(object())]}, r"object cannot be encoded.* at `\$\['a'\]\[1\].item`"),
        ([1, ["\ud800"]], r"at `\$\[1\]\[0\]`"),
        (Box("\ud800"), r"surrogate.* at `\$.item`"),
        (Box(pydantic.SecretStr("a")), "would arrive masked"),
        (loop, "contains itself"),
        (Box(loop), "contains itself"),
    ]:
        with pytest.raises(Unfit, match=cause):
            encode(value)


@dataclass
class Unresolved:
    owner: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    "annotation", [Unresolved, list[Exception], Callable[[], int], list[BaseModel], Box[type[int]]]
)
def test_an_annotation_that_cannot_be_checked_is_found_with_no_value(annotation):
    with pytest.raises(Unfit, match="cannot be checked"):
        Codec(annotation).verify()


def test_a_zone_that_this_machine_lacks_keeps_its_offset():
    moment = dt.datetime(2026, 7, 1, 23, tzinfo=ZoneInfo("Europe/Oslo"))
    arrived, trims = read(dt.datetime, elsewhere(encode(moment), Oslo="Olso"))
    assert (arrived.isoformat(), trims) == (moment.isoformat(), [("$", "class")])


def test_plain_data_for_a_migration_keeps_the_classes_of_what_is_left_alone():
    before = make_dataclass("Before", ["old", "steps", "day"])
    after = make_dataclass("After", [("new", int), ("steps", list[Step]), ("day", dt.date)])
    plain = migrated(encode(before(1, [REFUND], dt.date.min)), lambda data: data, NO_REFS)
    assert plain == {"old": 1, "steps": [{"name": "r", "cents": 5}], "day": dt.date.min}
    with pytest.raises(Unfit, match=r"\$.old"):
        Codec(after).from_plain(plain | {"new": 1})
    plain["new"] = plain.pop("old")
    assert Codec(after).from_plain(plain) == after(1, [REFUND], dt.date.min)


def test_json_needs_no_class():
    data = encode(Box({dt.date.min: (b"\xff", Colour.RED, SEARCH)}))
    search = {"name": "web", "site": "example.org"}
    assert to_json(data) == {"item": {"0001-01-01": ["/w==", "red", search]}}
    assert to_json(encode(SEARCH), classes=True) == {"$class": "Search", **search}


def test_the_first_version_of_the_format_stays_readable():
    stored = (
        b"\xc1\x01\x93\x92\xa5tuple\x92\x92\x00\x82\xa4name\xa1a\xa4site\xa1b"
        b"\x92\xa4date\xaa2026-01-02\x91\x92\xaaapp:Search\xa8app:Tool\x90"
    )
    assert Codec(tuple[Tool, dt.date]).decode(stored) == (Search("a", "b"), dt.date(2026, 1, 2))
