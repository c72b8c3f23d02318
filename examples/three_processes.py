"""Three domains, each in a process of its own, deadlock across NATS and recover.

    python three_processes.py [NATS_URL]

Without a URL it starts a server on a free loopback port, with a user for each domain.
"""

import asyncio
import os
import re
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

import unknot
from unknot import Actor, DeadlockError, Federation
from unknot.transport.nats import NatsTransport

NEXT = {"alpha": "beta", "beta": "gamma", "gamma": "alpha"}


class Meeting(Actor):
    def __init__(self) -> None:
        self.everyone = asyncio.Barrier(len(NEXT))

    async def attend(self) -> None:
        await self.everyone.wait()


class Agent(Actor):
    async def work(self, meeting: Meeting) -> str:
        await meeting.attend()  # so all three are busy when each asks the next
        try:
            return await self.ref(Agent, f"{NEXT[self.domain.name]}/agent").advise()
        except DeadlockError as error:
            return f"gave way in {' -> '.join(error.cycle)}"

    async def advise(self) -> str:
        return f"advice from {self.address} in process {os.getpid()}"


async def setup(name: str, federation: Federation) -> None:
    domain = await federation.domain(name)
    await domain.spawn(Agent, "agent")


alpha, beta, gamma = (partial(setup, name) for name in NEXT)  # for `unknot serve`


async def ask_all(url: str) -> None:
    async with Federation(transport=NatsTransport(url)) as federation:
        client = await federation.domain("client")
        meeting = await client.spawn(Meeting, "meeting", concurrency=len(NEXT))
        calls = [client.ref(Agent, f"{name}/agent").work(meeting) for name in NEXT]
        for name, answer in zip(NEXT, await asyncio.gather(*calls), strict=True):
            print(f"{name}/agent: {answer}")


@contextmanager
def running(*command: str, **variables: str) -> Iterator[Popen[str]]:
    with Popen(command, env=os.environ | variables, stderr=PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


async def wait_for(process: Popen[str], pattern: str) -> str:
    assert process.stderr is not None
    said = ""
    while line := await asyncio.to_thread(process.stderr.readline):
        if found := re.search(pattern, line):
            return found[1]
        said += line
    # Ctrl-C may be what ended that process. Give it a moment to cancel this task too.
    await asyncio.sleep(0.1)
    sys.exit(said.strip() or "a process ended before it was ready")


async def start_server(stack: ExitStack) -> dict[str, str]:
    """Returns each domain's URL."""
    program = shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")
    if program is None:
        sys.exit("give a NATS URL, or get nats-server: apt install nats-server, or brew install it")
    passwords = {name: f"p{secrets.token_hex(16)}" for name in [*NEXT, "client"]}
    variables = {f"{name.upper()}_PASSWORD": password for name, password in passwords.items()}
    command = [program, "-c", str(Path(__file__).with_name("nats-server.conf")), "-p", "-1"]
    server = stack.enter_context(running(*command, **variables))
    place = await wait_for(server, r"client connections on (\S+)")
    print(f"process {server.pid}: nats-server on {place}", flush=True)
    return {name: f"nats://{name}:{password}@{place}" for name, password in passwords.items()}


async def main(url: str | None = None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    with ExitStack() as stack:
        urls = dict.fromkeys([*NEXT, "client"], url) if url else await start_server(stack)
        hosts = []
        for name in NEXT:
            command = [sys.executable, "-m", "unknot", "serve", f"{__file__}:{name}"]
            hosts.append(stack.enter_context(running(*command, UNKNOT_NATS=urls[name])))
        for host in hosts:
            print(f"process {host.pid}: {await wait_for(host, 'ready, (.*)')}", flush=True)
        await ask_all(urls["client"])


if __name__ == "__main__":
    try:
        unknot.run(main, *sys.argv[1:2])
    except asyncio.CancelledError:
        sys.exit("interrupted")
