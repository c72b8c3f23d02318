"""What runs on a thread goes on working beside an event loop that is never idle."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from unknot import DurableActor, Federation
from unknot.dashboard import serve
from unknot.journal import Journal


@dataclass
class Total:
    value: int = 0


class Counter(DurableActor[Total]):
    async def add(self) -> int:
        self.state.value += 1
        return self.state.value


@asynccontextmanager
async def never_idle():
    async def work():
        while True:
            until = time.perf_counter() + 0.0005
            while time.perf_counter() < until:
                pass
            await asyncio.sleep(0)

    task = asyncio.create_task(work())
    try:
        async with asyncio.timeout(30):
            yield
    finally:
        task.cancel()


async def test_sqlite_commits(tmp_path):
    async with Federation(store=tmp_path / "app.db") as federation:
        counter = await (await federation.domain("home")).spawn(Counter, "counter")
        async with never_idle():
            assert [await counter.add() for _ in range(20)] == list(range(1, 21))


async def test_the_dashboard_answers():
    async with Federation() as federation, serve(federation) as url, never_idle():
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        writer.write(b"GET /status HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        writer.close()


async def test_a_journal_is_written(tmp_path):
    path = tmp_path / "journal.jsonl"
    async with Federation() as federation, never_idle(), Journal(federation, path):
        await federation.domain("home")
        while b'"home"' not in path.read_bytes():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
