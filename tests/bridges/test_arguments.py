"""The bridges beside the MCP SDK's own `add_tool`, on the same handlers and arguments."""

import enum
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.types import ImageContent, TextContent
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    Field,
    HttpUrl,
    PositiveInt,
    SecretStr,
    field_validator,
)

from tests.bridges.test_a2a import client_of, result_of, send, skill, state_of
from unknot import Actor, Federation
from unknot.bridges.mcp import server

pytestmark = pytest.mark.one_loop


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Box:
    side: Annotated[int, Field(gt=0)]


@dataclass
class Bag:
    litres: int


class User(BaseModel):
    name: str = "ann"
    password: SecretStr


class Tag(BaseModel):
    name: str = Field(alias="tagName", min_length=2)

    @field_validator("name")
    @classmethod
    def mark(cls, name):
        return f"#{name}"


class Bank(Actor):
    async def pay(self, cents: Annotated[int, Field(gt=0, le=100, description="amount")]) -> str:
        return repr(cents)

    async def top(self, n: int = Field(3, ge=1, description="how many")) -> str:
        return repr(n)

    async def need(self, n: int = Field(description="no default")) -> str:
        return repr(n)

    async def fresh(self, names: list[str] = Field(default_factory=list)) -> str:  # noqa: B008
        return repr(names)

    async def inner(self, n: Annotated[int, Field(default=7)]) -> str:
        return repr(n)

    async def checked(self, n: Annotated[int, Field(validate_default=True)] = "5") -> str:
        return repr(n)

    async def loose(
        self,
        k: Annotated[str, Field(default=None)],
        n: int = Field(None),
        m: PositiveInt = Field(0),  # noqa: B008
    ) -> str:
        return repr((k, n, m))

    async def move(self, source: Annotated[str, Field(alias="from", pattern="^[a-z]+$")]) -> str:
        return repr(source)

    async def each(self, counts: dict[str, list[PositiveInt]] | None = None) -> str:
        return repr(counts)

    async def exact(self, n: Annotated[int, Field(strict=True)]) -> str:
        return repr(n)

    async def double(self, n: Annotated[int, AfterValidator(lambda n: 2 * n)]) -> str:
        return repr(n)

    async def mixed(self, flag: bool, ratio: float, day: date, colour: Colour) -> str:
        return repr((flag, ratio, day, colour))

    async def note(self, text: str | None) -> str:
        return repr(text)

    async def anything(self, value: Any) -> str:
        return repr(value)

    async def pack(self, box: Box) -> str:
        return repr(box)

    async def label(self, tags: Annotated[list[Tag], Field(max_length=1)]) -> str:
        return repr(tags)

    async def fetch(self, url: HttpUrl, to: Path, price: Decimal = Field(gt=0)) -> str:  # noqa: B008
        return repr((url, to, price))

    async def secret(self, word: SecretStr) -> str:
        return word.get_secret_value()

    async def either(self, thing: Box | Bag, when: datetime | None = None) -> str:
        return f"{thing!r} {when}"

    async def unset(self, n: int | None = Field(None), rate: float = Field(1)) -> str:
        return repr((n, float(rate)))

    async def login(self, user: User) -> str:
        return repr(
            (user.name, user.password.get_secret_value(), user.model_fields_set == {"password"})
        )

    async def schema(self, json: int, copy: tuple[int, str] = (0, "")) -> str:
        return repr((json, copy))


MIXED = {"flag": "yes", "ratio": 2, "day": "2030-01-02", "colour": "red"}
CASES = {
    "pay": [{"cents": cents} for cents in (-5, 0, 5, 101, 2.0, 2.5, "7", "x", None, True)] + [{}],
    "top": [{}, {"n": 0}, {"n": 9}],
    "need": [{}, {"n": 1}],
    "fresh": [{}, {"names": '["a"]'}, {"names": "a"}, {"names": "[1]"}, {"names": "["}],
    "inner": [{}, {"n": 1}],
    "checked": [{}],
    "loose": [{}, {"n": 1}, {"n": None}, {"m": 0}],
    "move": [{"from": "here"}, {"from": "HERE"}, {"source": "here"}],
    "each": [{}, *({"counts": c} for c in ("null", {"a": [1, 0]}, '{"a": [1.0, "2"]}'))],
    "exact": [{"n": 1}, {"n": "1"}],
    "double": [{"n": 2}],
    "mixed": [MIXED, MIXED | {"day": "soon"}, MIXED | {"colour": "blue"}],
    "note": [{"text": text} for text in ("null", "[1]", None, 5)],
    "anything": [{"value": value} for value in ("[1]", "1", '"a"', {"a": None})],
    "pack": [{"box": box} for box in ({"side": 1}, {"side": 0}, '{"side": 2}')],
    "label": [{"tags": [{"tagName": name}] * n} for name, n in (("ab", 1), ("a", 1), ("ab", 2))],
    "fetch": [{"url": url, "to": "a/b", "price": 1.5} for url in ("https://example.com", "a")],
    "secret": [{"word": "hush"}],
    "either": [{"thing": {"litres": 2}, "when": "2030-01-02T03:04:05+05:30"}, {"thing": {}}],
    "unset": [{"n": 1}, {}],
    "login": [{"user": {"password": "hush"}}],
    "schema": [{"json": 1}, {"json": 1, "copy": '[1, "a"]'}],
}


async def outcome(client, name, arguments):
    result = await client.call_tool(name, arguments)
    return "refused" if result.is_error else result.content[0].text


def sdk_server(actor, names):
    sdk = MCPServer("sdk", log_level=None)
    for name in names:
        sdk.add_tool(getattr(actor, name))
    return sdk


async def spawn(federation, cls):
    return await (await federation.domain("town")).spawn(cls, "actor")


async def test_both_bridges_take_and_refuse_what_the_sdk_does():
    async with Federation() as federation:
        ref = await spawn(federation, Bank)
        async with (
            Client(sdk_server(Bank(), CASES)) as sdk,
            Client(server(ref)) as ours,
            client_of(ref) as agent,
        ):
            differences = []
            for name, cases in CASES.items():
                for arguments in cases:
                    expected = await outcome(sdk, name, arguments)
                    task = await send(agent, skill(name, **arguments))
                    got = "refused" if state_of(task) == "rejected" else result_of(task)[0]
                    if {got, await outcome(ours, name, arguments)} != {expected}:
                        differences.append((name, arguments, expected, got, str(task.status)))
            assert differences == []


async def test_schemas_are_the_sdks():
    async def schemas(tools):
        return {
            tool.name: (tool.input_schema["properties"], tool.input_schema.get("required", []))
            for tool in await tools.list_tools()
            if "$defs" not in tool.input_schema  # we give definitions other names
        }

    async with Federation() as federation:
        ours = await schemas(server(await spawn(federation, Bank)))
    assert ours == await schemas(sdk_server(Bank(), CASES))
    assert ours["top"][0]["n"]["description"] == "how many"


class Scan(BaseModel):
    kind: Literal["scan"]
    data: bytes


class Memo(BaseModel):
    kind: Literal["memo"]
    data: str


class Sealed(BaseModel):
    data: Base64Bytes


class Folder(msgspec.Struct):
    scans: list[Scan]
    pages: int = 1


class Archive(Actor):
    async def file(self, papers: list[Scan | Memo]) -> str:
        return repr([paper.data for paper in papers])

    async def open(self, sealed: Sealed) -> str:
        return repr(sealed.data)

    async def copy(self, scan: Scan) -> Scan:
        return scan

    async def shelve(self, folders: Annotated[list[Folder], Field(max_length=1)]) -> list[Folder]:
        return folders

    async def rename(self, old: Annotated[int, Field(alias="new", gt=0)] = 1, **more: int) -> int:
        return old

    async def draw(self) -> list[ImageContent | TextContent]:
        return [ImageContent(data="iVBORw==", mime_type="image/png"), TextContent(text="a chart")]


async def test_bytes_in_models_are_base64_and_structs_follow_the_same_rules():
    scan = {"kind": "scan", "data": "YWJj"}
    async with Federation() as federation, Client(server(await spawn(federation, Archive))) as ours:
        papers = [scan, scan | {"kind": "memo"}]
        assert await outcome(ours, "file", {"papers": papers}) == "[b'abc', 'YWJj']"
        assert await outcome(ours, "open", {"sealed": {"data": "YWJj"}}) == "b'abc'"
        assert (await ours.call_tool("copy", {"scan": scan})).structured_content == scan
        binary = scan | {"data": "AP+A"}
        assert (await ours.call_tool("copy", {"scan": binary})).structured_content == binary
        refusal = await ours.call_tool("copy", {"scan": scan | {"data": "not base64"}})
        assert "bytes must be sent as base64" in refusal.content[0].text

        quoted = msgspec.json.encode([{"scans": [scan], "pages": 2.0}]).decode()
        shelved = await ours.call_tool("shelve", {"folders": quoted})
        assert shelved.structured_content == {"result": [{"scans": [scan], "pages": 2}]}
        assert await outcome(ours, "shelve", {"folders": [{"scans": []}] * 2}) == "refused"
        assert await outcome(ours, "rename", {"old": -1}) == "refused"


async def test_content_blocks_arrive_as_from_the_sdk():
    async with (
        Federation() as federation,
        Client(server(await spawn(federation, Archive))) as ours,
        Client(sdk_server(Archive(), ["draw"])) as sdk,
    ):
        got, expected = await ours.call_tool("draw"), await sdk.call_tool("draw")
    assert (got.content, got.structured_content) == (expected.content, None)
    assert got.content[0].type == "image"
