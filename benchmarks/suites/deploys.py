"""The pause that callers see in a handover and a failover, and Postgres beside casty."""

import asyncio
import itertools
import signal
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from types import ModuleType
from typing import NamedTuple

import uvloop

from benchmarks.durable_peers import unknot as ours
from benchmarks.harness import Figure, Finding, Skipped, Table, check, interleave
from benchmarks.suites.durable import ROUNDS, SAMPLE_SECONDS, WIDTHS, Sampler
from tests.support import nats_server, postgres_server
from unknot import once

DEAD_AFTER = 4.0
LONG_TURN = 3.0
KEYS, ON_STOP = 50, 0.2


class Fault(NamedTuple):
    signal: int
    times: int
    long_turn: float = 0.0
    """The seconds of a turn of another actor, which has begun when the signal comes."""
    slow_keys: int = 0
    """How many hosted keys are active, each with an `on_stop` of `ON_STOP` seconds."""


FAULTS = {
    "handover": Fault(signal.SIGTERM, 5),
    f"handover during a turn of {LONG_TURN:g} s": Fault(signal.SIGTERM, 3, long_turn=LONG_TURN),
    f"handover with {KEYS} on_stops of {ON_STOP:g} s": Fault(signal.SIGTERM, 3, slow_keys=KEYS),
    "failover": Fault(signal.SIGKILL, 3),
}


async def pauses(nats: str, store: str, quick: bool) -> dict[str, list[float]]:
    """For each fault, the longest gaps in ms between answers to four callers that never rest."""
    # It needs the `nats` extra.
    from tests.support.fleet import Account, Fleet, Session, Worker, traffic, until

    found: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        async with Fleet(Path(folder), nats, store, DEAD_AFTER) as fleet:
            worker = fleet.client.ref(Worker, "shop/one")
            account = fleet.client.ref(Account, "shop/account")

            async def call(number: int) -> int:
                return await once(account.add, key=str(number))(1)

            owner, answered = await fleet.start("shop", on_stop=ON_STOP), 0
            await owner.until_said("unknot: ready")
            for name, fault in itertools.islice(FAULTS.items(), 1 if quick else None):
                for _ in range(1 if quick else fault.times):
                    standby = await fleet.start("shop", on_stop=ON_STOP)
                    for key in range(fault.slow_keys):
                        await fleet.client.ref(Session, f"shop/session/{key}").open()
                    async with traffic(call, gap=0.001) as flow:
                        turn = asyncio.ensure_future(worker.run(owner.pid, fault.long_turn, []))
                        await until(lambda: any(r[1] == owner.pid for r in fleet.runs()))  # noqa: B023
                        if not fault.long_turn:
                            await turn
                        began = monotonic()
                        owner.signal(fault.signal)
                        await standby.until_said("unknot: ready")
                        await flow.flows()
                    check(f"the process of the turn in a {name}", await turn, owner.pid)
                    check(f"failed calls in a {name}", flow.failed, {})
                    found.setdefault(name, []).append(1000 * flow.longest_pause(began))
                    owner, answered = standby, answered + len(flow.answered)
            check("calls that ran twice", fleet.ran_twice(), [])
            check("the total", await account.add(0), answered)
    return found


async def increments(peers: list[ModuleType], url: str, quick: bool) -> dict[str, dict]:
    seconds, rounds = (0.01, 1) if quick else (SAMPLE_SECONDS, ROUNDS)
    rates = {}
    async with AsyncExitStack() as running:
        adders = {
            each.NAME: await running.enter_async_context(each.counters(url)) for each in peers
        }
        for label, width in WIDTHS.items():
            keys = [f"{width}-{number}" for number in range(width)]
            samplers = {name: Sampler(name, add, keys, seconds) for name, add in adders.items()}
            rates[label] = await interleave(samplers, rounds)
    return rates


def throughput(url: str, quick: bool) -> Iterator[Finding]:
    peers = [ours]
    if find_spec("casty"):
        peers.append(import_module("benchmarks.durable_peers.casty"))
    else:
        yield Skipped("casty on Postgres", "casty is not installed")
    rates = uvloop.run(increments(peers, url, quick))
    rows = {peer.NAME: [Figure.of(each[peer.NAME]) for each in rates.values()] for peer in peers}
    yield Table("postgres", "Increments a second, each synced to Postgres", list(rates), rows)


def takeovers(url: str, quick: bool) -> Iterator[Finding]:
    with nats_server.NatsServer() as nats:
        stores = {"Postgres": url} if quick else {"SQLite": "", "Postgres": url}
        found = {name: uvloop.run(pauses(nats.url, store, quick)) for name, store in stores.items()}
    rows = {name: [Figure.of(each) for each in times.values()] for name, times in found.items()}
    columns = [f"{fault}, ms" for fault in found["Postgres"]]
    yield Table("takeovers", "The longest that callers wait for an answer", columns, rows)


def run(quick: bool) -> Iterator[Finding]:
    for server, module in ((nats_server, "nats"), (postgres_server, "asyncpg")):
        if server.PROGRAM is None:
            yield Skipped("deploys", server.MISSING)
            return
        if not find_spec(module):
            yield Skipped("deploys", 'needs two extras: pip install ".[nats,postgres]"')
            return
    with postgres_server.PostgresServer() as postgres:
        yield from throughput(postgres.url(), quick)
        yield from takeovers(postgres.url(), quick)
