"""Logs and readers, on every kind of store."""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import msgspec
import pydantic
import pytest

from tests.actors.durable.conftest import WatchedStore
from unknot import (
    Actor,
    ActorStopped,
    CallDenied,
    DurableActor,
    Federation,
    InvalidCall,
    Log,
    StoreError,
    reader,
    stop,
)
from unknot.actors.kernel import mailbox

virtual = pytest.mark.virtual


@dataclass
class Note:
    text: str


@dataclass
class Case:
    title: str = ""
    notes: Log[Note] = field(default_factory=Log)


class Desk(DurableActor[Case]):
    async def add(self, *texts: str, seconds: float = 0, fail: bool = False) -> int:
        self.state.title = texts[-1]
        self.state.notes.extend(map(Note, texts))
        await asyncio.sleep(seconds)
        if fail:
            raise KeyError
        return len(self.state.notes)

    async def do(self, work):
        return await work(self)

    @reader
    async def look(self, work):
        return await work(self)

    @reader
    async def texts(self, start: int = 0, stop: int | None = None, after: float = 0) -> list[str]:
        notes = self.state.notes
        await asyncio.sleep(after)
        return [note.text for note in await notes.read(start, stop)]

    @reader
    async def watch(self, after: int = 0) -> AsyncIterator[tuple[int, str]]:
        async for offset, note in self.state.notes.follow(after):
            yield offset, note.text


def change(work):
    async def run(self):
        work(self)

    return run


async def first(stream, count):
    items = []
    async for item in stream:
        items.append(item)
        if len(items) == count:
            break
    await stream.aclose()
    return items


@pytest.fixture
async def desk(shop):
    await shop.host(Desk, "desk")
    return shop.ref(Desk, "shop/desk/1")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "shop.db")
    server = request.getfixturevalue("postgres_server")
    return server.url(server.empty_database())


@pytest.mark.one_loop
async def test_a_log_outlives_its_process_and_is_shown_and_copied(location, tmp_path):
    texts = [str(n) for n in range(1200)]
    async with Federation(store=location) as federation:
        shop = await federation.domain("shop")
        await shop.host(Desk, "desk")
        for key in ("acme/1", "acme/2", "acme", "zeta"):
            await shop.ref(Desk, f"shop/desk/{key}").add(*texts)
        await shop.ref(Desk, "shop/desk/acme/2").do(change(lambda self: self.forget()))
        assert [key async for key in shop.keys("desk", "acme")] == ["acme", "acme/1"]
    command = [sys.executable, "-m", "unknot", "store", location]
    await asyncio.to_thread(subprocess.check_output, [*command, "copy", tmp_path / "copy.db"])
    shown = await asyncio.to_thread(subprocess.check_output, [*command, "show", "shop/desk/acme"])
    assert json.loads(shown)["logs"]["notes"][1]["value"] == {"text": "1"}
    async with Federation(store=tmp_path / "copy.db") as federation:
        shop = await federation.domain("shop")
        await shop.host(Desk, "desk")
        desk = shop.ref(Desk, "shop/desk/acme")
        assert await desk.texts() == texts
        assert await first(desk.watch(1198), 2) == [(1199, "1198"), (1200, "1199")]


@virtual
async def test_keys_are_read_in_pages(shop, desk):
    keys = [f"{n:04}" for n in range(1100)]
    await asyncio.gather(*(shop.ref(Desk, f"shop/desk/{key}").add("x") for key in keys))
    assert [key async for key in shop.keys("desk")] == keys


@virtual
async def test_a_log_reads_as_a_list_would_through_drops_and_early_commits(desk):
    model = []

    async def work(self):
        notes = self.state.notes
        for number, (added, dropped) in enumerate([(3, 0), (2, 1), (0, 0), (4, 6), (1, 9), (3, 1)]):
            new = [Note(f"{number}.{n}") for n in range(added)]
            notes.extend(new)
            notes.drop(dropped)
            model[:] = [*model, *new][dropped:]
            for start, stop_ in [(0, None), (-2, None), (1, 3), (2, -1), (9, None), (3, 1)]:
                assert await notes.read(start, stop_) == model[start:stop_]
            assert len(notes) == len(model)
            if number % 2 == 0:
                await self.commit()

    await desk.do(work)
    await stop(desk)
    assert await first(desk.watch(), 2) == [(12, "5.1"), (13, "5.2")]


@virtual
async def test_a_turn_writes_only_what_it_appends(store, desk):
    await desk.add(*map(str, range(1000)))
    await stop(desk)
    await desk.add("one more")
    assert store.commits[-1].size < 200


@virtual
async def test_entries_are_copies_and_an_unfit_one_raises_at_its_line(desk):
    async def work(self):
        self.state.notes.append(note := Note("a"))
        note.text = (await self.state.notes.read())[0].text = "changed"
        for bad in (Note(5), print, Note("x" * 2**24)):
            with pytest.raises(InvalidCall, match="not added to notes"):
                self.state.notes.extend([Note("b"), bad])

    await desk.do(work)
    assert await desk.texts() == ["a"]


@virtual
@pytest.mark.parametrize("how", ["drop", "replace", "new state", "forget", "forget and stop"])
async def test_offsets_are_never_used_again_and_old_entries_are_deleted(store, desk, how):
    def clear(self):
        if how == "drop":
            self.state.notes.drop(9)
        elif how == "replace":
            self.state.notes = Log()
        elif how == "new state":
            self.state = Case()
        else:
            self.forget()

    await desk.add("a", "b")
    await desk.do(change(clear))
    assert await store.rows("entries") == []
    if how == "forget and stop":
        await stop(desk)
    await desk.add("c")
    assert await first(desk.watch(), 1) == [(3, "c")]


@virtual
async def test_a_reader_sees_the_last_commit_while_a_turn_runs(shop, callee_domain):
    desk = shop.ref(Desk, (await callee_domain.spawn(Desk, "desk")).address)
    await desk.add("kept")
    following = asyncio.ensure_future(first(desk.watch(), 2))
    failing = asyncio.gather(desk.add("lost", seconds=60, fail=True), return_exceptions=True)
    queued = asyncio.ensure_future(desk.add("later"))
    await asyncio.sleep(1)
    assert await asyncio.wait_for(desk.texts(), 1) == ["kept"]
    await asyncio.gather(failing, queued)
    assert await following == [(1, "kept"), (2, "later")]


@virtual
async def test_a_turn_may_call_its_own_actors_reader(desk):
    async def work(self):
        self.state.notes.append(Note("not yet"))
        return await desk.texts()

    assert await desk.do(work) == []


@virtual
async def test_a_reader_keeps_the_entries_of_the_commit_that_it_saw(store, desk):
    await desk.add("a", "b")
    reading = asyncio.ensure_future(desk.texts(after=5))
    await asyncio.sleep(1)
    await desk.do(change(lambda self: self.state.notes.drop(1)))
    assert (await desk.texts(), await reading) == (["b"], ["a", "b"])
    await asyncio.sleep(1)
    assert len(await store.rows("entries")) == 1


@virtual
@pytest.mark.parametrize(
    "work",
    [
        lambda self: self.state.notes.append(Note("")),
        lambda self: self.state.notes.drop(1),
        lambda self: self.forget(),
        lambda self: self.commit(),
        lambda self: self.schedule(self.add)("x"),
        lambda self: self.unschedule("x"),
        lambda self: setattr(self.state, "title", "changed"),
        lambda self: setattr(self, "state", Case()),
    ],
)
async def test_a_reader_cannot_write(store, desk, work):
    await desk.add("a")
    with pytest.raises(RuntimeError, match="is a reader"):
        await desk.look(change(work))
    assert len(store.commits) == 1


@virtual
async def test_many_followers_read_each_entry_once_and_a_slow_one_delays_nobody():
    class Counting(WatchedStore):
        read = 0

        async def entries(self, *arguments):
            page = await super().entries(*arguments)
            self.read += len(page)
            return page

    async with Federation(store=(store := Counting())) as federation:
        desk = await (await federation.domain("shop")).spawn(Desk, "desk")
        await desk.add(*map(str, range(30)))
        await anext(slow := desk.watch())
        following = asyncio.gather(*(first(desk.watch(), 40) for _ in range(1000)))
        for n in range(30, 40):
            await desk.add(str(n), seconds=1)
        assert await following == [[(n + 1, str(n)) for n in range(40)]] * 1000
        assert store.read == 30
        await slow.aclose()


@virtual
@pytest.mark.parametrize("how", ["stop", "passivate", "shutdown"])
async def test_an_open_stream_holds_up_no_stop(store, how):
    loop = asyncio.get_running_loop()
    async with Federation(store=store, shutdown=60) as federation:
        shop, web = await federation.domain("shop"), await federation.domain("web")
        await shop.host(Desk, "desk")
        await shop.spawn(Desk, "desk")
        desk = web.ref(Desk, "shop/desk" if how == "stop" else "shop/desk/1")
        following = asyncio.ensure_future(first(desk.watch(), 1))
        await asyncio.sleep(3600)
        if how != "shutdown":
            await stop(desk)
    with pytest.raises(ActorStopped, match="read again"):
        await following
    assert loop.time() < 3601


@virtual
async def test_a_plain_actors_readers_wait_for_its_start_and_have_a_bound(shop, monkeypatch):
    class Gauge(Actor):
        async def on_start(self) -> None:
            await asyncio.sleep(1)
            self.level = 0

        async def fill(self) -> None:
            self.level = 1
            await asyncio.sleep(60)

        @reader
        async def read(self, seconds: float = 0) -> int:
            await asyncio.sleep(seconds)
            return self.level

    monkeypatch.setattr(mailbox, "MAX_READERS", 2)
    await shop.host(Gauge, "gauge")
    gauge = shop.ref(Gauge, "shop/gauge/1")
    filling = asyncio.ensure_future(gauge.fill())
    assert await asyncio.wait_for(gauge.read(0.1), 2) == 1
    *levels, refused = await asyncio.gather(
        *(gauge.read(1) for _ in range(3)), return_exceptions=True
    )
    assert (levels, type(refused)) == ([1, 1], CallDenied)
    await filling


def keeper(state, **members):
    class Keeper(DurableActor[state]):
        async def do(self, work):
            return await work(self)

    for name, value in members.items():
        setattr(Keeper, name, classmethod(value) if callable(value) else value)
    return Keeper


@dataclass
class Listed:
    title: str = ""
    notes: list[Note] = field(default_factory=list)


class Model(pydantic.BaseModel):
    title: str = ""
    notes: Log[Note] = pydantic.Field(default_factory=Log)


class Struct(msgspec.Struct):
    title: str = ""
    notes: Log[Note] = msgspec.field(default_factory=Log)


@virtual
@pytest.mark.parametrize("state", [Case, Model, Struct])
async def test_a_list_becomes_a_log_with_no_migration(store, shop, state):
    old = await shop.spawn(keeper(Listed), "desk")
    await old.do(change(lambda self: self.state.notes.extend([Note("a"), Note("b")])))
    for _ in range(2):
        await stop(old)
        new = await shop.spawn(keeper(state), "desk")
        await new.do(change(lambda self: self.state.notes.append(Note("c"))))
    assert await new.do(lambda self: self.state.notes.read()) == [*map(Note, "abcc")]
    assert len(await store.rows("entries")) == 4


@virtual
async def test_an_old_entry_is_migrated_or_refused_and_never_trimmed(store, shop):
    @dataclass
    class Line:
        words: str

    @dataclass
    class Later:
        lines: Log[Line] = field(default_factory=Log)

    def migrate(cls, data, version):
        return {"lines": data["notes"]}

    def migrate_entry(cls, field, data, version):
        return {"words": f"{field} {version} {data['text']}"}

    await (desk := await shop.spawn(Desk, "desk")).add("a")
    await stop(desk)
    strict = await shop.spawn(keeper(Later, state_version=2, migrate=migrate), "desk")
    await strict.do(change(lambda self: self.state.lines.append(Line("b"))))
    with pytest.raises(StoreError, match=r"entry 1 of lines.*migrate_entry.*untouched"):
        await strict.do(lambda self: self.state.lines.read())
    await stop(desk)
    later = keeper(Later, state_version=2, migrate_entry=migrate_entry)
    lines = await (await shop.spawn(later, "desk")).do(lambda self: self.state.lines.read())
    assert lines == [Line("lines 1 a"), Line("b")]
    await stop(desk)
    bare = await shop.spawn(keeper(Listed, state_version=3, migrate=lambda *_: {}), "desk")
    await bare.do(change(lambda self: setattr(self.state, "title", "new")))
    assert await store.rows("entries") == []


@virtual
async def test_a_log_stays_in_its_turn(federation, shop):
    class Leaky(Desk):
        async def whole(self) -> Case:
            return self.state

    desk = await shop.spawn(Leaky, "desk")
    with pytest.raises(RuntimeError, match="only inside a turn"):
        (await desk.whole()).notes.append(Note(""))
    with pytest.raises(InvalidCall, match="top-level field"):
        await (await federation.domain("web")).ref(Leaky, "shop/desk").whole()
    with pytest.raises(RuntimeError, match="@reader"):
        await desk.do(lambda self: anext(self.state.notes.follow()))


@virtual
async def test_a_large_state_is_reported_once(shop, events):
    desk = await shop.spawn(keeper(Listed), "desk")
    for _ in range(4):
        await desk.do(change(lambda self: self.state.notes.append(Note("x" * 400_000))))
    assert [(each.kind, each.field, "Log" in each.advice) for each in events] == [
        ("state.large", "notes", True)
    ]
