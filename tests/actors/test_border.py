"""Values and errors as they cross from one domain to another."""

import asyncio
import datetime
import re
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import msgspec
import pydantic
import pytest

from tests.actors.puppet import Stage
from tests.world import World
from unknot import (
    Actor,
    ActorNotFound,
    CallDenied,
    DeadlineExceeded,
    DeadlockError,
    InvalidCall,
    RemoteError,
)


class Adds(Protocol):
    async def add(self, *terms: int, scale: int = 1, **more: int) -> int: ...


class Model(pydantic.BaseModel):
    when: datetime.date
    blob: bytes = b""
    written: int = pydantic.Field(0, serialization_alias="out")
    read: int = pydantic.Field(0, validation_alias="given")


class Point(msgspec.Struct):
    x: int


@dataclass
class Order:
    points: list[Point]
    model: Model | None = None


@runtime_checkable
class CheckedAdds(Adds, Protocol): ...


@dataclass
class Job:
    worker: CheckedAdds
    unchecked: Adds | None = None


class Unsendable(pydantic.BaseModel):
    def model_dump(self, **options):
        raise KeyError("no dump")


class Service(Actor):
    async def add(self, *terms: int, scale: int = 1, **more: int) -> int:
        return scale * (sum(terms) + sum(more.values()))

    async def echo(self, value):
        return value

    async def order(self, value: Order) -> Order:
        return value

    async def models(self, value: dict[str, Model]) -> dict[str, Model]:
        return value

    async def me(self) -> "Service":
        return self

    async def use(self, workers: list[Adds]) -> int:
        return await workers[0].add(1, 2)

    async def job(self, job: Job) -> int:
        return await job.worker.add(1, await job.unchecked.add(2))

    async def mixed(self, value: tuple[Model, Adds]) -> int:
        return await value[1].add(value[0].when.day)

    async def bad(self, name: str) -> int:
        return BAD_VALUES[name]()


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


BAD_VALUES = {
    "16 MiB": lambda: bytes(2**24 + 1),
    "nested": lambda: nested(150),
    "levels deep": lambda: nested(100_000),
    "surrogate": lambda: "\ud800",
    "cannot be encoded": object,
    "no dump": Unsendable,
}
DAY = datetime.date(2030, 1, 2)


async def serve(world, name="service"):
    await world.spawn(Service, name)
    return world.ref(Service, name)


async def test_values_arrive_as_their_annotations(open_world):
    async with open_world() as world:
        service = await serve(world)
        order = Order([Point(1)], Model(when=DAY, written=1, given=2))
        returned = await service.order(order)
        assert (returned == order, returned is order) == (True, not world.across)
        models = {"a": Model(when=DAY, blob=b"text", written=1, given=2)}
        assert await service.models(value=models) == models
        assert await world.ref(Adds, "service").add(1, 2, scale=2, terms=3) == 12
        for value in (bytes(2**24 - 5), nested(90)):
            assert await service.echo(value) == value


@pytest.mark.parametrize("within", ["list", "dataclass", "tuple with a model", "no annotation"])
async def test_refs_travel(open_world, within):
    async with open_world() as world:
        service, other = await serve(world), await (await serve(world, "other")).me()
        if within == "list":
            assert await service.use([other]) == 3
        elif within == "dataclass":
            assert await service.job(Job(other, other)) == 3
        elif within == "tuple with a model":
            assert await service.mixed((Model(when=DAY), other)) == 2
        else:
            assert await (await service.echo(other)).add(3) == 3


@pytest.mark.parametrize("cause", BAD_VALUES)
async def test_a_value_that_cannot_cross_is_refused_both_ways(cause):
    async with World(across=True) as world:
        service = await serve(world)
        with pytest.raises(InvalidCall, match=cause) as argument:
            await service.echo(BAD_VALUES[cause]())
        with pytest.raises(InvalidCall, match=cause) as reply:
            await service.bad(cause)
        assert (argument.value.started, reply.value.started) == (False, True)
        assert await service.add(1) == 1


async def test_wrong_types_and_names_are_refused():
    async with World(across=True) as world:
        service = await serve(world)
        untyped = await service.echo(service)
        for cause, call in {
            "'terms'.*Expected `int`": lambda: service.add("1"),
            "'extra'.*Expected `int`": lambda: service.add(extra=None),
            r"points\[0\].x": lambda: service.order(Order([Point("1")])),
            "a.when": lambda: service.models({"a": {}}),
            "16 MiB": lambda: service.add(bytes(2**23), bytes(2**23)),
            "'workers'": lambda: service.use(["service-domain/service"]),
            "no handler 'xxx": lambda: getattr(untyped, "x" * 400)(),
            "no handler": lambda: getattr(untyped, "\ud800")(),
        }.items():
            with pytest.raises(InvalidCall, match=cause):
                await asyncio.wait_for(call(), 5)


class Custom(Exception):
    pass


def wide_group(depth):
    if not depth:
        return ValueError("\N{SNOWMAN}" * 20_000)
    return ExceptionGroup("wide", [wide_group(depth - 1)] * 8)


@pytest.mark.parametrize(
    ("error", "arrives_as", "text"),
    [
        (KeyError("key"), KeyError, "^'key'$"),
        (FileNotFoundError(2, "gone", "a.txt"), FileNotFoundError, "gone: 'a.txt'"),
        (ValueError("bad \ud800"), ValueError, "bad"),
        (Custom("mine"), RemoteError, "Custom: mine"),
        (ActorNotFound("inner"), ActorNotFound, "inner"),
        (DeadlineExceeded("late"), DeadlineExceeded, "^late$"),
        (DeadlockError("odd", cycle=[object()]), DeadlockError, "odd"),
        (wide_group(3), ExceptionGroup, "wide"),
    ],
)
async def test_errors_arrive(open_world, error, arrives_as, text):
    async with open_world() as world:
        stage = Stage(world)

        @stage.script
        async def throw(actor):
            raise error

        with pytest.raises(arrives_as if world.across else type(error)) as caught:
            await asyncio.wait_for((await stage.spawn("a")).run("throw"), 5)
        assert getattr(caught.value, "started", True) is True
        if world.across:
            assert re.search(text, str(caught.value))


async def test_allow_holds_whoever_made_the_ref():
    async with World(across=True) as world:
        vault = await world.federation.domain("vault", allow=["friend-domain"])
        own = await vault.spawn(Service, "service")
        assert await (await serve(world, "friend")).use([own]) == 3
        with pytest.raises(CallDenied, match="stranger-domain"):
            await (await serve(world, "stranger")).use([own])
        for address, error in {
            "vault/service": CallDenied,
            "vault/nobody": CallDenied,
            "friend-domain/nobody": ActorNotFound,
            "nowhere/service": ActorNotFound,
        }.items():
            with pytest.raises(error) as caught:
                await world.client.ref(Adds, address).add()
            assert caught.value.started is False
