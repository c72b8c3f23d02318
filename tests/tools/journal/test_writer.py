import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from unknot import Actor, DeadlockError, Federation, tell
from unknot.journal import Journal
from unknot.journal.observer import MAX_WAITS

pytestmark = pytest.mark.virtual


class Agent(Actor):
    async def consult(self, peer: str, secret: str) -> str:
        await asyncio.sleep(0.1)
        try:
            return await self.ref(Agent, peer).echo(secret)
        except DeadlockError:
            return "gave way"

    async def echo(self, secret: str) -> str:
        return secret

    async def rest(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def relay(self, peer: str) -> None:
        await self.ref(Agent, peer).rest(0.0)

    async def fail(self, text: str) -> None:
        raise ValueError(text)


async def spawn(federation, domain, **settings):
    return await (await federation.domain(domain)).spawn(Agent, "agent", **settings)


async def knot(federation):
    a, b = await spawn(federation, "a"), await spawn(federation, "b")
    return await asyncio.gather(a.consult("b/agent", "s3cret"), b.consult("a/agent", "s3cret"))


def records(path, kind=None):
    found = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [record for record in found if kind in (None, record["kind"])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


async def test_it_holds_each_event_and_the_knot_but_no_argument_or_result(path):
    seen = []
    async with Federation() as federation, Journal(federation, path) as journal:
        federation.subscribe(seen.append)
        assert sorted(await knot(federation)) == ["gave way", "s3cret"]
    start, *rest = records(path)
    assert (start["kind"], start["version"], start["mode"]) == ("journal.start", 1, "ticketed")
    events = [(r["kind"], r["time"]) for r in rest if not r["kind"].startswith("journal.")]
    assert events == [(event.kind, event.time) for event in seen] != []
    _, knotted, *_, last = records(path, "journal.sample")
    queued = {(w["caller"], w["callee"]) for w in knotted["waits"] if w["state"] == "queued"}
    assert queued == {("a/agent", "b/agent"), ("b/agent", "a/agent")}
    assert (last["waits"], last["counters"]["deadlocks_broken"]) == ([], 1)
    assert b"s3cret" not in path.read_bytes()
    assert journal.dropped == 0


async def test_a_quiet_time_is_a_few_samples_that_end_just_before_the_change(path):
    async with Federation() as federation:
        agent = await spawn(federation, "a")
        async with Journal(federation, path):
            await asyncio.sleep(100.2)
            await agent.echo("")
            await asyncio.sleep(0.4)
    samples = [(r["time"], r["counters"]["completed"]) for r in records(path, "journal.sample")]
    assert samples[-3:-1] == [(100.0, 0), (100.5, 1)]
    assert len(samples) < 10


async def test_a_sample_of_a_crowd_is_bounded_and_keeps_the_waits_between_actors(path):
    async with Federation(shutdown=0) as federation:
        busy, relay = await spawn(federation, "a", mailbox=5000), await spawn(federation, "b")
        calls = [busy.rest(60) for _ in range(MAX_WAITS + 500)] + [relay.relay("a/agent")]
        waiting = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.1)
        async with Journal(federation, path):
            pass
    await waiting
    sample = records(path, "journal.sample")[0]
    assert (len(sample["waits"]), sample["waits_omitted"]) == (MAX_WAITS, 502)
    assert sample["waits"][0]["caller"] == "b/agent"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
async def test_a_stuck_disk_stops_no_call_and_each_drop_is_counted(path):
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    async with Federation() as federation:
        agent = await spawn(federation, "a")
        async with Journal(federation, path, interval=1000, buffer=20_000) as journal:
            for _ in range(400):
                await tell(agent.fail, "x" * 900)
            await agent.echo("")
            assert journal.dropped > 300
            os.set_blocking(pipe, True)
            reading = asyncio.get_running_loop().run_in_executor(None, read_all, pipe)
    found = [json.loads(line) for line in (await reading).splitlines()]
    counts = [record["count"] for record in found if record["kind"] == "journal.dropped"]
    assert sum(counts) == journal.dropped
    assert len(found) - len(counts) + journal.dropped == 400 + len(
        ["start", "first", "calls", "last"]
    )


def read_all(descriptor):
    with open(descriptor, "rb") as file:
        return file.read()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
async def test_a_full_disk_is_logged_once_and_the_app_goes_on(caplog):
    async with Federation() as federation, Journal(federation, "/dev/full") as journal:
        assert "s3cret" in await knot(federation)
    assert caplog.text.count("No space left on device") == 1
    assert journal.dropped >= 5


async def test_a_second_run_is_appended_after_a_torn_line(path):
    path.write_bytes(b'{"kind":"deadlock.det')
    async with Federation() as federation, Journal(federation, path):
        pass
    torn, start, *_ = path.read_bytes().splitlines()
    assert (torn, json.loads(start)["kind"]) == (b'{"kind":"deadlock.det', "journal.start")


async def test_bad_settings_name_their_cause(path):
    async with Federation() as federation:
        with pytest.raises(TypeError, match="federation must be a Federation"):
            Journal(path, federation)
        with pytest.raises(ValueError, match="interval"):
            Journal(federation, path, interval=0)
        with pytest.raises(ValueError, match="buffer"):
            Journal(federation, path, buffer=0)
        with pytest.raises(FileNotFoundError, match="nowhere"):
            await Journal(federation, path.parent / "nowhere/run.jsonl").__aenter__()
