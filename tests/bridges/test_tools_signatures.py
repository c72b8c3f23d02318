from __future__ import annotations

import inspect
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, get_type_hints

import msgspec
import pytest

from unknot import Actor, Federation
from unknot.bridges import tools

if TYPE_CHECKING:
    from decimal import Decimal


class Reviews(Protocol):
    async def review(self, text: str, tone: Literal["kind", "blunt"] = "kind") -> list[str]:
        """Review a text.

        Args:
            text: what to review
        """

    def notes(self, count: Annotated[int, "how many"]) -> AsyncIterator[str]: ...


class Reviewer(Actor, Reviews):
    async def review(self, text: str, tone: Literal["kind", "blunt"] = "kind") -> list[str]:
        return [tone, text]

    async def notes(self, count: Annotated[int, "how many"]) -> AsyncIterator[str]:
        for number in range(count):
            yield f"note {number}"


@dataclass
class Job:
    reviewer: Reviews


class Opaque: ...


class Parcel(msgspec.Struct):
    content: Opaque


class Awkward(Actor):
    async def no_schema(self, parcel: Parcel) -> None: ...

    async def ref_needed(self, peer: Reviewer) -> None: ...

    async def ref_in_a_field(self, jobs: list[Job]) -> None: ...

    async def callback(self, then: Callable[[], None]) -> None: ...

    async def variadic(self, *numbers: int) -> None: ...

    async def unresolved(self, price: Decimal) -> None: ...

    async def unresolved_result(self) -> Decimal: ...

    async def optional(self, peer: Reviews | None = None, a=1, /, b: int = 2, **more: int) -> list:
        return [peer, a, b, more]

    async def record(self) -> Job: ...

    async def nothing(self) -> None: ...

    async def untyped(self, value):
        return value


@pytest.fixture
def open_domain():
    class Opened(Federation):
        async def __aenter__(self):
            return await (await super().__aenter__()).domain("alpha")

    return Opened


@pytest.mark.parametrize("cls", [Reviews, Reviewer])
async def test_a_tool_looks_like_its_handler(open_domain, cls):
    async with open_domain() as alpha:
        await alpha.spawn(Reviewer, "reviewer")
        review, notes = tools(alpha.ref(cls, "alpha/reviewer"))
        assert await review("a poem", tone="blunt") == ["blunt", "a poem"]
        assert await notes(count=2) == ["note 0", "note 1"]
    assert all(map(inspect.iscoroutinefunction, [review, notes]))
    assert (review.__name__, notes.__name__) == ("review", "notes")
    assert review.__doc__ == "Review a text.\n\nArgs:\n    text: what to review"
    assert notes.__doc__ == "Call notes of alpha/reviewer."
    assert str(inspect.signature(review)).replace("typing.", "") == (
        "(text: str, tone: Literal['kind', 'blunt'] = 'kind') -> list[str] | str"
    )
    assert get_type_hints(notes, include_extras=True) == {
        "count": Annotated[int, "how many"],
        "return": list[str] | str,
    }


async def test_only_chooses_and_prefix_renames(open_domain):
    async with open_domain() as alpha:
        reviewer = await alpha.spawn(Reviewer, "reviewer")
        [tool] = tools(reviewer, only=["review", "review"], prefix="second_")
        assert (tool.__name__, await tool("it")) == ("second_review", ["kind", "it"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ref_needed", "'peer' takes a ref"),
        ("ref_in_a_field", "'jobs' takes a ref"),
        ("callback", "'then' takes a ref or a function"),
        ("no_schema", "'parcel' cannot be read (?s:.*)Opaque"),
        ("variadic", r"cannot fill \*numbers"),
        ("unresolved", "'price' cannot be read .*Decimal"),
    ],
)
async def test_what_no_model_can_give_is_refused_at_once(open_domain, name, cause):
    async with open_domain() as alpha:
        with pytest.raises(TypeError, match=f"Awkward.{name} cannot be a tool: .*{cause}.*only="):
            tools(alpha.ref(Awkward, "alpha/awkward"), only=[name])


async def test_optional_parameters_that_no_model_can_give_are_hidden(open_domain):
    async with open_domain() as alpha:
        [tool] = tools(await alpha.spawn(Awkward, "awkward"), only=["optional"])
        assert list(inspect.signature(tool).parameters) == ["a", "b"]
        assert await tool(a=5) == [None, 5, 2, {}]
        assert await tool(b=6) == [None, 1, 6, {}]
        assert await tool(peer="me") == (
            "InvalidCall: wrong arguments for alpha/awkward.optional: got an unexpected keyword "
            "argument 'peer'. Its parameters are: a, b."
        )


@pytest.mark.parametrize(
    ("name", "returns"),
    [("unresolved_result", Any), ("record", Any), ("untyped", Any), ("nothing", str | None)],
)
async def test_the_return_annotation_holds_for_data_and_for_errors(open_domain, name, returns):
    async with open_domain() as alpha:
        [tool] = tools(alpha.ref(Awkward, "alpha/awkward"), only=[name])
    assert get_type_hints(tool)["return"] == returns


async def test_a_result_is_json_data(open_domain):
    async with open_domain() as alpha:
        awkward = await alpha.spawn(Awkward, "awkward")
        [echo] = tools(awkward, only=["untyped"])
        assert await echo({1: Job(awkward)}) == {"1": {"reviewer": "alpha/awkward"}}
        assert type(await echo(type("Text", (str,), {})("words"))) is str
        assert "shown to a model: a value of type object" in await echo(object())


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"only": ["reveiw"]}, ValueError, "no handler 'reveiw'; its handlers are: review, notes"),
        ({"only": "review"}, TypeError, "a list of handlers' names"),
        ({"only": [Reviewer.review]}, TypeError, "a list of handlers' names"),
        ({"prefix": "beta/"}, ValueError, "must begin a Python name"),
        ({"sla": 5.0}, TypeError, "sla"),
        ({"accept": bool}, TypeError, "give sla= too"),
    ],
)
async def test_a_bad_setting_is_named(open_domain, settings, error, message):
    async with open_domain() as alpha:
        with pytest.raises(error, match=message):
            tools(alpha.ref(Reviews, "alpha/reviewer"), **settings)


async def test_it_needs_a_ref_whose_handlers_are_known():
    async with Federation() as federation:
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        awkward = await alpha.spawn(Awkward, "awkward")
        with pytest.raises(TypeError, match="takes a ref"):
            tools(Awkward)
        with pytest.raises(ValueError, match="has no handlers"):
            tools(alpha.ref(Actor, "alpha/awkward"))
        with pytest.raises(TypeError, match="came with no class"):
            tools(await beta.ref(Awkward, "alpha/awkward").untyped(awkward))


def test_the_bridge_loads_no_library():
    code = "import sys, unknot.bridges; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "unknot.bridges" in loaded
    assert {"pydantic", "pydantic_ai", "langchain_core", "mcp", "a2a"}.isdisjoint(loaded)
