"""What test_serve.py hosts. It reports on stderr, in order with the command's own lines."""

import asyncio
import sys
import time
from contextvars import ContextVar

from unknot import Actor, tell

REQUEST_ID = ContextVar("request_id")


class Refused(Exception):
    pass


def say(text):
    print(text, file=sys.stderr, flush=True)


class Worker(Actor):
    async def echo(self, text: str) -> str:
        return text

    async def relay(self, peer: str) -> str:
        return await self.ref(Worker, peer).echo(self.address)

    async def finish_when_told(self) -> str:
        say("working")
        await asyncio.to_thread(sys.stdin.readline)
        return "finished"

    async def hang(self) -> None:
        await asyncio.Event().wait()

    async def block(self) -> None:
        say("blocking")
        while True:  # Python sees a signal that comes just before a sleep only after it
            time.sleep(0.01)  # noqa: ASYNC251

    async def fail(self) -> None:
        raise KeyError("unheard")

    async def refuse(self) -> None:
        raise Refused(REQUEST_ID.get())

    async def on_stop(self):
        say(f"{self.address} stopped")


async def setup(federation, name="alpha"):
    return await (await federation.domain(name)).spawn(Worker, "worker")


async def two(federation):
    await tell((await setup(federation)).fail)
    await setup(federation, "beta")


async def refusing(federation):
    await setup(federation)
    REQUEST_ID.set("r1")
    try:
        await (await federation.domain("beta")).ref(Worker, "alpha/worker").refuse()
    except Refused as error:
        say(f"refused {error}")


async def hanging(federation):
    await tell((await setup(federation)).hang)


async def blocking(federation):
    await (await setup(federation)).block()


async def endless(federation):
    await setup(federation)
    say("setting up")
    await asyncio.Event().wait()


async def failing(federation):
    raise KeyError("no model at postgres://app:hunter2@db\nsecond line")


async def exiting(federation):
    sys.exit(0)


async def empty(federation):
    pass


async def no_argument():
    pass
