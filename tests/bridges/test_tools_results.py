"""A handler offered through `tools` behaves like the same function given to the library."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
import pytest
from langgraph.types import Command
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent, ImageUrl, Tool, ToolReturn
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from tests.bridges.agent_libraries import calling, on_langgraph, on_pydantic_ai
from unknot import SLA, Actor, Admission, Federation
from unknot.bridges import tools

pytestmark = pytest.mark.one_loop

PICTURE = BinaryContent(b"\x89PNG", media_type="image/png")


class Line(msgspec.Struct):
    count: int


class Painter(Actor):
    async def chart(self) -> BinaryContent:
        return PICTURE

    async def album(self) -> list[str | ImageUrl | BinaryContent]:
        return ["two pictures", ImageUrl("https://example.com/a.png"), PICTURE]

    async def framed(self) -> ToolReturn:
        return ToolReturn("done", content=["look", PICTURE], metadata={"cost": 1})

    async def steer(self) -> Command:
        return Command(goto="elsewhere")

    async def sketch(
        self,
        lines: Annotated[list[Line], Field(max_length=1)],
        pens: list[str] = Field(default_factory=list),  # noqa: B008
        width: int = Field(3, gt=0),
    ) -> str:
        return f"drew {len(lines)} {pens} {width}"


async def seen_by_the_model(offered):
    seen = []

    async def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(info.function_tools[0].name, {})])
        seen.extend(part.content for part in messages[-1].parts)
        return ModelResponse([TextPart("done")])

    await Agent(FunctionModel(model), tools=offered).run("draw")
    return seen


@pytest.mark.parametrize("name", ["chart", "album", "framed"])
async def test_pictures_reach_a_pydantic_ai_model_as_pictures(name):
    async with Federation() as federation:
        painter = await (await federation.domain("a")).spawn(Painter, "painter")
        expected = await seen_by_the_model([getattr(Painter(), name)])
        assert await seen_by_the_model(tools(painter, only=[name])) == expected


async def test_a_command_reaches_langgraph_as_itself():
    async with Federation() as federation:
        painter = await (await federation.domain("a")).spawn(Painter, "painter")
        assert await tools(painter, only=["steer"])[0]() == Command(goto="elsewhere")


@pytest.mark.parametrize("library", [on_pydantic_ai, on_langgraph])
async def test_field_defaults_and_constraints_apply(library):
    async with Federation() as federation:
        painter = await (await federation.domain("a")).spawn(Painter, "painter")
        offered, line = tools(painter, only=["sketch"]), {"count": 1}
        assert await library(offered, calling(("sketch", {"lines": [line]}))) == "drew 1 [] 3"
        assert await offered[0]([]) == "drew 0 [] 3"
        for wrong in ({"lines": [line] * 2}, {"lines": [], "width": 0}):
            assert "drew" not in await library(offered, calling(("sketch", wrong)))


class Stamp(BaseModel):
    image: bytes


class Letter(msgspec.Struct):
    stamp: Stamp


class Post(Actor):
    async def send(self, letters: Annotated[list[Letter], Field(max_length=2)]) -> str:
        return repr(letters[0].stamp.image)


@pytest.mark.parametrize("library", [on_pydantic_ai, on_langgraph])
async def test_a_struct_is_shown_and_read_as_the_servers_do(library):
    async with Federation() as federation:
        offered = tools(await (await federation.domain("a")).spawn(Post, "post"))
        shown = Tool(offered[0]).function_schema.json_schema["properties"]["letters"]
        assert shown["maxItems"] == 2
        stamp = shown["items"]["properties"]["stamp"]
        assert stamp["properties"]["image"]["contentEncoding"] == "base64"
        letters = [{"stamp": {"image": "AP+A"}}]
        assert await library(offered, calling(("send", {"letters": letters}))) == repr(
            b"\0\xff\x80"
        )


class Pager(Actor):
    async def page(self, size: int = None, after: str = Field(None)) -> str:  # noqa: RUF013
        return f"{size} {after}"


@pytest.mark.parametrize("library", [on_pydantic_ai, on_langgraph])
async def test_a_default_that_does_not_fit_its_annotation_crosses_a_border(library):
    async with Federation() as federation:
        await (await federation.domain("a")).spawn(Pager, "pager")
        offered = tools((await federation.domain("b")).ref(Pager, "a/pager"))
        assert await library(offered, calling(("page", {}))) == "None None"


class Writer(Actor):
    async def words(self, pause: float) -> AsyncIterator[str]:
        await asyncio.sleep(pause)
        yield "word"

    async def title(self) -> str:
        await asyncio.sleep(5)
        return "title"


@pytest.mark.virtual
async def test_a_stream_takes_an_sla_and_first_item_binds_only_streams():
    async with Federation() as federation:
        writer = await (await federation.domain("a")).spawn(Writer, "w", admission=Admission())
        words, title = tools(writer, only=["words", "title"], sla=SLA(60, first_item=2))
        assert await words(1) == ["word"]
        assert await title() == "title"
        assert (await words(3)).startswith("DeadlineExceeded")
