"""Every fault of real processes, in random order: `make deploys ARGS='--rounds 5'`."""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

import uvloop

from tests.deploys import scenarios
from tests.support.nats_server import NatsServer
from tests.support.postgres_server import PostgresServer

DEAD_AFTER = 4.0
EVERYWHERE = {
    "deploy": scenarios.deploy,
    "deploy with a long turn": partial(scenarios.deploy, slow_turn=1.5 * DEAD_AFTER),
    "kill": scenarios.kill,
    "freeze": scenarios.freeze,
    "cut from NATS": scenarios.cut_from_nats,
}
FAULTS = {
    # An owner that is frozen inside a commit holds SQLite's file lock until it wakes.
    "sqlite": {name: fault for name, fault in EVERYWHERE.items() if name != "freeze"},
    "postgres": EVERYWHERE
    | {
        "cut from the store": scenarios.cut_from_the_store,
        "restart the store": partial(scenarios.restart_the_store, seconds=DEAD_AFTER),
    },
}


async def run(kind, rounds, folder, nats, postgres):
    store = str(folder / "shop.db") if kind == "sqlite" else ""
    postgres = postgres if kind == "postgres" else None
    async with scenarios.site(folder, nats, postgres, store=store, dead_after=DEAD_AFTER) as site:
        for _ in range(rounds):
            for name in random.sample(list(FAULTS[kind]), len(FAULTS[kind])):
                print(f"store {kind}: {name}", end="", flush=True)
                await FAULTS[kind][name](site)
                seconds = site.timings.pop() if site.timings else None
                print(": ok" if seconds is None else f": the standby served after {seconds:.1f} s")
                assert seconds is None or seconds < DEAD_AFTER + 2


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.deploys", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--store", choices=FAULTS, action="append", help="both unless given")
    options = parser.parse_args()
    with NatsServer() as nats, PostgresServer() as postgres:
        for kind in options.store or FAULTS:
            with tempfile.TemporaryDirectory() as folder:
                uvloop.run(run(kind, options.rounds, Path(folder), nats, postgres))


if __name__ == "__main__":
    main()
