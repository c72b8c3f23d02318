"""A domain of the app in a process of its own, which lives until its input is closed."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import uvloop

from tests.transport.app import App
from unknot import Federation, Recovery
from unknot.transport.nats import NatsTransport


class Children(ExitStack):
    async def start(self, url, *names, **settings):
        """`settings` are those of `serve`. Returns the last process, once all are ready."""
        processes = [self.launch(url, name, **settings) for name in names]
        for process in processes:
            assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
        return processes[-1]

    def launch(self, url, name, **settings):
        command = [sys.executable, "-m", __spec__.name, json.dumps([url, name, settings])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes)
        self.enter_context(process)
        self.callback(process.kill)
        return process


def kill(process):
    process.kill()
    process.wait()


async def serve(url, name, dead_after=4.0, recovery=None, die_at=None):
    transport = NatsTransport(url, dead_after=dead_after)
    async with Federation(transport=transport, recovery=Recovery(**recovery or {})) as federation:
        federation.subscribe(lambda e: e.kind == die_at and os.kill(os.getpid(), signal.SIGKILL))
        await App.start(federation, name)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


def main():
    url, name, settings = json.loads(sys.argv[1])
    offset = settings.pop("clock_offset", 0)

    class OffsetLoop(asyncio.SelectorEventLoop):
        def time(self):
            return super().time() + offset

    with asyncio.Runner(loop_factory=OffsetLoop if offset else uvloop.new_event_loop) as runner:
        runner.run(serve(url, name, **settings))


if __name__ == "__main__":
    main()
