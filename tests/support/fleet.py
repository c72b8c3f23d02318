"""Real `unknot serve` processes under traffic, for benchmarks and tests of deploys."""

import asyncio
import itertools
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Self

from unknot import Actor, Domain, DurableActor, Federation, UnknotError, resumable, step
from unknot.transport.nats import NatsTransport

_ROOT = Path(__file__).parents[2]
_WAIT_SECONDS = 60


class Worker(Actor):
    """Each run is written down outside the process, where a kill cannot lose it."""

    async def run(self, number: int, seconds: float, route: list[str]) -> int:
        """Sleep, then call the first address of `route` with the rest. Returns the process id."""
        runs = os.open(os.environ["FLEET_RUNS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(runs, f"{self.address} {number} {os.getpid()}\n".encode())
        os.close(runs)
        await asyncio.sleep(seconds)
        if route:
            await self.domain.ref(Worker, route[0]).run(number, 0, route[1:])
        return os.getpid()


class Session(Actor):
    async def open(self) -> None:
        """Activate the key."""

    async def on_stop(self) -> None:
        await asyncio.sleep(float(os.environ["FLEET_STOP_SECONDS"]))


@dataclass
class Balance:
    total: int = 0


class Account(DurableActor[Balance]):
    async def add(self, amount: int) -> int:
        self.state.total += amount
        return self.state.total

    async def pay(self, payee: str) -> None:
        self.state.total -= 1
        self.schedule(self.domain.ref(Account, payee).add)(1)


@dataclass
class Lines:
    numbers: list[int] = field(default_factory=list)


class Ledger(DurableActor[Lines]):
    async def add(self, number: int) -> tuple[int, int]:
        """Returns the line's place and the process id."""
        self.state.numbers.append(number)
        return len(self.state.numbers) - 1, os.getpid()

    async def read(self) -> list[int]:
        return self.state.numbers

    async def where(self) -> int:
        return os.getpid()

    async def post(self, to: str, number: int, after: float) -> None:
        self.schedule(self.ref(Ledger, to).add, after=after)(number)

    @resumable
    async def errand(self, to: str, number: int, seconds: float) -> None:
        await step("work", asyncio.sleep, seconds)
        await step("report", self.ref(Ledger, to).add, number)


async def setup(federation: Federation) -> None:
    for name in os.environ["FLEET_DOMAINS"].split():
        domain = await federation.domain(name)
        await asyncio.sleep(float(os.environ["FLEET_SETUP_SECONDS"]))
        for actor in ("one", "two"):
            await domain.spawn(Worker, actor)
        await domain.spawn(Account, "account")
        await domain.host(Session, "session")
        await domain.host(Worker, "worker")
        await domain.host(Ledger, "ledger")


class Process:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self.said = ""
        self._process = process
        self._reading = asyncio.ensure_future(self._read())

    @property
    def serves(self) -> bool:
        return "unknot: ready" in self.said and self._process.returncode is None

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def until_said(self, *texts: str) -> None:
        """Any one of them will do."""
        await until(lambda: any(text in self.said for text in texts) or self._reading.done())
        if not any(text in self.said for text in texts):
            raise RuntimeError(f"it ended without saying {texts}:\n{self.said}")

    async def ended(self) -> int:
        async with asyncio.timeout(_WAIT_SECONDS):
            await asyncio.shield(self._reading)
            return await self._process.wait()

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self.ended()

    async def _read(self) -> None:
        assert self._process.stderr is not None
        while data := await self._process.stderr.read(2**16):
            self.said += data.decode(errors="replace")


class Fleet:
    """`async with Fleet(...) as fleet:`. Its own process runs the domain `client`."""

    client: Domain

    def __init__(
        self,
        folder: Path,
        nats: str,
        store: str = "",
        dead_after: float = 4.0,
        shutdown: float = 30.0,
    ) -> None:
        """With no `store`, its processes share a SQLite file in `folder`."""
        self._shutdown = shutdown
        self._runs = folder / "runs"
        self._nats, self._store, self.dead_after = nats, store or str(folder / "db"), dead_after
        self._federation = Federation(
            transport=NatsTransport(nats, dead_after=dead_after), shutdown=0
        )
        self.processes: list[Process] = []

    async def __aenter__(self) -> Self:
        self._runs.write_text("")
        await self._federation.__aenter__()
        self.client = await self._federation.domain("client")
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._federation.__aexit__(None, None, None)
        finally:
            await asyncio.gather(*(process.kill() for process in self.processes))

    async def start(
        self,
        domains: str,
        *options: str,
        nats: str = "",
        store: str = "",
        setup: float = 0.0,
        on_stop: float = 0.0,
        spread: bool = False,
    ) -> Process:
        """Returns once the process serves or stands by. `nats` and `store` replace the fleet's."""
        command = [sys.executable, "-m", "unknot", "serve", f"{__name__}:setup"]
        command += [
            "--spread" if spread else "--standby",
            "--dead-after",
            str(self.dead_after),
            "--shutdown",
            str(self._shutdown),
            *options,
        ]
        variables = {
            "UNKNOT_NATS": nats or self._nats,
            "FLEET_DOMAINS": domains,
            "FLEET_RUNS": str(self._runs),
            "UNKNOT_STORE": store or self._store,
            "FLEET_STOP_SECONDS": str(on_stop),
            "FLEET_SETUP_SECONDS": str(setup),
        }
        process = Process(
            await asyncio.create_subprocess_exec(
                *command, cwd=_ROOT, env=os.environ | variables, stderr=asyncio.subprocess.PIPE
            )
        )
        self.processes.append(process)
        await process.until_said("unknot: ready", "unknot: standing by")
        return process

    def runs(self) -> list[tuple[str, int, int]]:
        """The address, the call's number and the process id of each turn, as they began."""
        lines = map(str.split, self._runs.read_text().splitlines())
        return [(address, int(number), int(pid)) for address, number, pid in lines]

    def ran_twice(self) -> list[tuple[str, int]]:
        counts = Counter((address, number) for address, number, _ in self.runs())
        return [run for run, count in counts.items() if count > 1]


class Traffic:
    """Callers that each make one numbered call after another."""

    def __init__(self, numbers: "itertools.count[int]") -> None:
        self.answered: dict[int, float] = {}
        """When, by `time.monotonic`."""
        self.failed: dict[int, UnknotError] = {}
        self.flowing = True
        self._numbers = numbers
        self._crash: Exception | None = None

    async def flows(self, answers: int = 20) -> None:
        enough = len(self.answered) + answers
        await until(lambda: len(self.answered) >= enough or self._crash)
        if self._crash:
            raise self._crash

    def longest_pause(self, since: float) -> float:
        times = [since, *(time for time in self.answered.values() if time > since)]
        return max(after - before for before, after in itertools.pairwise(times))

    async def keep_calling(self, call: Callable[[int], Awaitable[object]], gap: float) -> None:
        while self.flowing:
            try:
                await call(number := next(self._numbers))
                self.answered[number] = monotonic()
            except UnknotError as error:
                self.failed[number] = error
            except Exception as error:
                self._crash = error
                raise
            await asyncio.sleep(gap)


_NUMBERS = itertools.count()


@asynccontextmanager
async def traffic(
    call: Callable[[int], Awaitable[object]], callers: int = 4, gap: float = 0.005
) -> AsyncIterator[Traffic]:
    """The block begins once calls flow. When it ends, so have they all."""
    flow = Traffic(_NUMBERS)
    calling = asyncio.gather(*(flow.keep_calling(call, gap) for _ in range(callers)))
    try:
        await flow.flows(callers)
        yield flow
        flow.flowing = False
        await asyncio.wait_for(calling, _WAIT_SECONDS)
    finally:
        calling.cancel()
        await asyncio.gather(calling, return_exceptions=True)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(_WAIT_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
