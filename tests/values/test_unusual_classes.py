"""Features of dataclasses, attrs, msgspec and pydantic that a plain copy of the fields loses."""

from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, make_dataclass
from fractions import Fraction
from functools import cached_property
from typing import Generic, Self, TypeVar
from uuid import UUID, uuid4

import attr
import attrs
import msgspec
import pydantic
import pytest
from msgspec import UNSET, UnsetType
from pydantic import BaseModel, Field
from pydantic_core import ErrorDetails
from typing_extensions import TypedDict

from tests.values.generated import portrait
from unknot.values import Codec, Unfit, encode

T = TypeVar("T")


class Step(BaseModel, revalidate_instances="always"):
    name: str = ""


class Refund(Step):
    cents: int = 0


class Steps(list[Step]):
    pass


class StepLike(TypedDict):
    name: str


@dataclass
class Tool:
    name: str = ""

    @cached_property
    def title(self):
        return self.name.title()


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Link:
    next: Self | None = None
    callbacks: list[Callable] = field(default_factory=list)


@dataclass
class Failed(Exception):
    code: int


class Thread(BaseModel):
    replies: list[Self] = []


class Totals(BaseModel):
    by_day: dict[str, list[int]] = Field(default_factory=lambda: defaultdict(list))
    sum: float = Field(default_factory=int)


@pydantic.dataclasses.dataclass(config={"extra": "allow"})
class Attachment:
    blob: pydantic.Base64Bytes


class Part(TypedDict):
    blob: pydantic.Base64Bytes


class Mail(BaseModel):
    parts: list[Part]


class Row(msgspec.Struct, array_like=True):
    first: int | UnsetType = UNSET
    second: int | UnsetType = 0


@attrs.frozen(cache_hash=True)
class Seat:
    row: int


@attrs.define
class Visit:
    id: UUID = attrs.field(init=False)
    ended: float = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self):
        self.id = uuid4()


@attr.s
class Kit:
    tool = attr.ib(type=Tool)


def with_cache():
    tool = Tool("saw")
    assert tool.title == "Saw"
    return tool


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[Step], [Refund(cents=5)]),
        (Iterable[Step], [Step()]),
        (Mapping[str, Step], OrderedDict(a=Step())),
        (Steps, Steps([Refund(cents=5)])),
        (Box[Step | StepLike], Box({"name": "a"})),
        (Box[Step] | Box[Tool], Box(Tool("a"))),
        (list[Box[str]] | list[Box[int]], [Box(1)]),
        (Link, Link(Link())),
        (Thread, Thread(replies=[Thread(replies=[])])),
        (Failed, Failed(3)),
        (Tool, with_cache()),
        (Totals, Totals()),
        (Attachment, Attachment(blob=b"YWJjZA==")),
        (Mail, Mail(parts=[{"blob": b"YWJjZA=="}])),
        (Row, Row(second=2)),
        (set[Seat], {Seat(1)}),
        (Visit, Visit()),
        (Kit, Kit(Tool("a"))),
        (ErrorDetails, {"type": "missing", "loc": ("a", 1), "msg": "", "input": None}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_it_comes_back_the_same(annotation, value):
    codec, trims = Codec(annotation), []
    codec.verify()
    arrived = codec.decode(encode(value), trimmed=trims.append)
    assert (arrived, portrait(arrived), trims) == (value, portrait(value), [])


def test_a_default_that_has_a_factory_of_its_own_is_not_called():
    usual = namedtuple("Supply", "factory")(list)
    plant = make_dataclass("Plant", [("supply", object, usual)])
    assert Codec(plant).decode(encode({})).supply is usual


def test_the_extra_fields_of_a_pydantic_dataclass_are_kept():
    assert Codec(Attachment).decode(encode(Attachment(blob=b"", size=3))).size == 3


class PricedTool(Tool):
    def __init__(self, name, cents):
        self.name, self.cents = name, cents


class History(list):
    def __init__(self, items=(), owner=None):
        super().__init__(items)
        self.owner = owner


class Person(BaseModel, extra="allow"):
    name: str = Field("", alias="Name")


@pytest.mark.parametrize(
    ("value", "place"),
    [
        (PricedTool("saw", 5), "$.cents"),
        (History([1], "ann"), "$.owner"),
        (Step().model_copy(update={"cents": 5}), "$.cents"),
        (Person(Name="field", name="extra"), "$.name"),
        (Row(second=UNSET), "$.second"),
    ],
)
def test_what_is_left_behind_is_reported(value, place):
    trims = []
    Codec(type(value)).decode(encode(value), trimmed=trims.append)
    assert [trim.place for trim in trims] == [place]


class Hashtag(str):
    def __new__(cls, word):
        return super().__new__(cls, f"#{word}")


class Point(tuple):
    def __new__(cls, x, y=0):
        return super().__new__(cls, (x, y))


@pytest.mark.parametrize("value", [Hashtag("tea"), Point(1, 2)])
def test_a_subclass_whose_constructor_would_change_it_is_refused(value):
    with pytest.raises(Unfit, match=r"changes the value.*`\$\[0\]`"):
        Codec(list[type(value)]).decode(encode([value]))


class Cents(namedtuple("Cents", "amount currency", defaults=["EUR"])):
    def __new__(cls, euros):
        return super().__new__(cls, 100 * euros)


def test_a_named_tuple_arrives_as_its_own_constructor_left_it():
    arrived = Codec(Cents).decode(encode(Cents(2)))
    assert (type(arrived), arrived) == (Cents, (200, "EUR"))


def test_a_list_that_a_set_would_shorten_does_not_fit_stored_state():
    tagged = make_dataclass("Tagged", [("tags", set[str])])
    assert Codec(tagged).decode(encode({"tags": ["a", "b"]})).tags == {"a", "b"}
    with pytest.raises(Unfit, match=r"repeated items.*`\$.tags`"):
        Codec(tagged).decode(encode({"tags": ["a", "a"]}))


class Socket:
    pass


class Session(BaseModel, arbitrary_types_allowed=True):
    socket: Socket


class Login(BaseModel, arbitrary_types_allowed=True):
    password: pydantic.SecretStr
    share: Fraction
    socket: Socket | None = None


@pytest.mark.parametrize(
    "annotation", [Session, list[Session], type[Step], pydantic.SecretStr, Box[pydantic.SecretStr]]
)
def test_an_annotation_that_pydantic_takes_may_still_let_nothing_arrive(annotation):
    with pytest.raises(Unfit, match="cannot be checked"):
        Codec(annotation).verify()


def test_a_model_may_hold_what_only_it_can_write():
    codec = Codec(Login)
    codec.verify()
    data = encode(Login(password="a", share=Fraction(1, 3)))
    assert codec.decode(data, trimmed=[].append).share == Fraction(1, 3)


@dataclass
class Outcome:
    error: Exception | None
    size: int = None


class Hooks(TypedDict, total=False):
    name: str
    on_done: Callable[[], None]


class Job(msgspec.Struct, omit_defaults=True):
    retries: int = None
    on_done: Callable = print


@attrs.define
class Counter:
    count: int
    _socket: Socket = attrs.field(init=False, factory=Socket, eq=False)


@pytest.mark.parametrize(
    ("annotation", "value", "trimmed"),
    [
        (Outcome, Outcome(None), []),
        (Hooks, {"name": "a"}, []),
        (Job, Job(), ["$.on_done"]),
        (Counter, Counter(1), ["$._socket"]),
        (msgspec.msgpack.Ext, msgspec.msgpack.Ext(5, b"a"), []),
    ],
)
def test_a_field_that_holds_nothing_to_send_does_not_stop_its_record(annotation, value, trimmed):
    codec, trims = Codec(annotation), []
    codec.verify()
    assert codec.decode(encode(value), trimmed=trims.append) == value
    assert [trim.place for trim in trims] == trimmed


@pytest.mark.parametrize(
    ("value", "place"),
    [(Outcome(KeyError()), "error"), (Job(on_done=len), "on_done"), (Outcome(None, "a"), "size")],
)
def test_such_a_field_is_refused_once_it_holds_what_cannot_arrive(value, place):
    with pytest.raises(Unfit, match=rf"`\$.{place}`"):
        Codec(type(value)).decode(encode(value), trimmed=[].append)


def test_stored_state_never_loses_a_private_field_that_cannot_be_encoded():
    with pytest.raises(Unfit, match=r"cannot be encoded.*`\$._socket`"):
        Codec(Counter).encode(Counter(1))


def test_an_omitted_default_passes_a_receiver_that_forbids_unknown_fields():
    fields = [("size", int, 1), ("tags", list[str], []), ("note", str, "")]
    new = msgspec.defstruct("Job", fields, omit_defaults=True)
    old = msgspec.defstruct("Job", [("size", int, 2)], forbid_unknown_fields=True)
    trims = []
    assert Codec(old).decode(encode(new()), trimmed=trims.append) == old(size=1)
    assert [trim.place for trim in trims] == ["$.tags", "$.note"]
    with pytest.raises(Unfit, match="unknown field `tags`"):
        Codec(old).decode(encode(new(tags=["a"])), trimmed=trims.append)
