"""The recipe for callers that are not async, in real threads, forks and a running loop."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nats_server import NatsServer

APP = """
import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from unknot import Actor, DurableActor, current_call, resumable

@dataclass
class Balance:
    total: int = 0

class Account(DurableActor[Balance]):
    async def add(self, amount: int) -> int:
        self.state.total += amount
        return self.state.total

    @resumable
    async def double(self, number: int) -> int:
        return 2 * number

class Room(Actor):
    def __init__(self):
        self.eight, self.held, self.let_go = asyncio.Barrier(8), asyncio.Event(), asyncio.Event()

    async def meet(self) -> str:
        await self.eight.wait()
        return current_call().caller

    async def remaining(self) -> float | None:
        return current_call().remaining

    async def hold(self) -> None:
        self.held.set()
        try:
            await asyncio.sleep(600)
        finally:
            self.let_go.set()

    async def until(self, event: str) -> None:
        await getattr(self, event).wait()

    async def count(self) -> AsyncIterator[int]:
        for number in range(3):
            yield number

async def setup(federation):
    shop = await federation.domain("shop", allow=["web"])
    await shop.host(Account, "account")
    await shop.spawn(Room, "room", concurrency=16)
"""

PRELUDE = """
import asyncio, multiprocessing, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor

from app import Account, Room
from blocking import call, ref
from unknot import ActorNotFound, DomainUnreachable, call_options, start

def add(key):
    return call(ref(Account, f"shop/account/{key}").add, amount=1)

def room():
    return ref(Room, "shop/room")
"""

THREADS = """
with ThreadPoolExecutor(8) as pool:  # nobody is answered until all eight are in
    print(set(pool.map(lambda _: call(room().meet), range(8))))
    print(sorted(pool.map(add, ["threads"] * 20)) == list(range(1, 21)))
with call_options(timeout=50):
    print(0 < call(room().remaining) <= 50)
print(call(room().remaining))
try:
    call(ref(Room, "shop/nowhere").meet)
except ActorNotFound:
    print("not found")
"""

FORKS = """
print(add("forks"), flush=True)
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    print(sorted(pool.map(add, ["forks"] * 4, 1)), flush=True)
if (child := os.fork()) == 0:  # this one runs the interpreter's whole exit, as gunicorn's do
    print(add("forks"))
    sys.exit()
print(os.waitpid(child, 0)[1], add("forks"))
"""

NOTEBOOK = """
async def read():
    return [each async for each in room().count()]

async def cell():
    run = call(start(ref(Account, "shop/account/notebook").double), 21)
    print(add("notebook"), call(run.result), call(read))

asyncio.run(cell())
asyncio.run(cell())
"""

INTERRUPT = """
def interrupt():
    call(room().until, "held")
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

threading.Thread(target=interrupt).start()
try:
    call(room().hold)
except KeyboardInterrupt:
    call(room().until, "let_go")
    print("cancelled")
"""

OUTAGE = """
url, os.environ["UNKNOT_NATS"] = os.environ["UNKNOT_NATS"], sys.argv[1]
try:
    add("outage")
except DomainUnreachable:
    os.environ["UNKNOT_NATS"] = url
    print(add("outage"))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocking")
    page = (Path(__file__).parents[2] / "docs/web.md").read_text(encoding="utf-8")
    recipe = re.search(r"`blocking.py`:\n+```python\n(.*?)```", page, re.DOTALL)[1]
    (folder / "blocking.py").write_text(recipe, encoding="utf-8")
    (folder / "app.py").write_text(APP, encoding="utf-8")

    def run(program, *arguments):
        # From 3.12, Python warns of any fork beside a thread.
        command = [sys.executable, "-W", "ignore:This process", "-c", PRELUDE + program, *arguments]
        done = subprocess.run(command, capture_output=True, timeout=60, **settings)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    with NatsServer() as server:
        settings = {"cwd": folder, "env": os.environ | {"UNKNOT_NATS": server.url}, "text": True}
        serve = [Path(sys.executable).with_name("unknot"), "serve", "app:setup", "--spread"]
        with subprocess.Popen([*serve, "--store=db"], stderr=subprocess.PIPE, **settings) as node:
            try:
                assert "ready" in node.stderr.readline()
                yield run
            finally:
                node.kill()


def test_threads_call_side_by_side(run):
    assert run(THREADS) == ["{'web'}", "True", "True", "None", "not found"]


@pytest.mark.skipif(sys.platform != "linux", reason="a fork beside threads is safe only there")
def test_children_of_a_process_that_has_called_make_their_own_clients(run):
    assert run(FORKS) == ["1", "[2, 3, 4, 5]", "6", "0 7"]


def test_it_calls_from_inside_a_running_loop(run):
    assert run(NOTEBOOK) == ["1 42 [0, 1, 2]", "2 42 [0, 1, 2]"]


def test_an_interrupt_cancels_the_turn(run):
    assert run(INTERRUPT) == ["cancelled"]


def test_a_call_that_finds_no_server_does_not_spoil_the_next(run):
    with NatsServer() as stopped:
        stopped.stop()
        assert run(OUTAGE, stopped.url) == ["1"]
