"""Every fault of real processes, in random order: `make deploys ARGS='--rounds 5'`."""

import argparse
import itertools
import random
import tempfile
from functools import partial
from pathlib import Path

import uvloop

from tests.deploys import nodes, scenarios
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

NODES_EVERYWHERE = {
    "join and leave": nodes.join_and_leave,
    "replace all": nodes.replace_all,
    "kill": nodes.kill,
    "cut from NATS": nodes.cut_from_nats,
}
NODE_FAULTS = {
    "sqlite": NODES_EVERYWHERE,
    "postgres": NODES_EVERYWHERE
    | {
        "freeze": nodes.freeze,
        "cut from the store": nodes.cut_from_the_store,
        "restart the store": partial(nodes.restart_the_store, seconds=DEAD_AFTER),
    },
}
NO_PAUSE = 1.5
"""Half a lease. A call that had waited for a lost node would take longer."""


async def run_spread(kind, options, folder, nats, postgres):
    postgres = postgres if kind == "postgres" else None
    async with nodes.site(folder, nats, postgres, dead_after=DEAD_AFTER) as site:
        for name in shuffled(NODE_FAULTS[kind], options):
            print(f"spread, store {kind}: {name}", end="", flush=True)
            seen = await NODE_FAULTS[kind][name](site)
            print(f": {seen}")
            assert seen.served_after < DEAD_AFTER + 2
            assert seen.others_waited < NO_PAUSE or name == "restart the store"


def shuffled(faults, options):
    names = [name for name in faults if name in (options.fault or faults)]
    return [name for _ in range(options.rounds) for name in random.sample(names, len(names))]


async def run_standby(kind, options, folder, nats, postgres):
    store = str(folder / "shop.db") if kind == "sqlite" else ""
    postgres = postgres if kind == "postgres" else None
    async with scenarios.site(folder, nats, postgres, store=store, dead_after=DEAD_AFTER) as site:
        for name in shuffled(FAULTS[kind], options):
            print(f"store {kind}: {name}", end="", flush=True)
            await FAULTS[kind][name](site)
            seconds = site.timings.pop() if site.timings else None
            print(": ok" if seconds is None else f": the standby served after {seconds:.1f} s")
            assert seconds is None or seconds < DEAD_AFTER + 2


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.deploys", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--store", choices=FAULTS, action="append", help="both unless given")
    runs = {"standby": run_standby, "spread": run_spread}
    parser.add_argument("--as", choices=runs, action="append", dest="ways", help="or both")
    faults = FAULTS["postgres"] | NODE_FAULTS["postgres"]
    parser.add_argument("--fault", choices=faults, action="append", help="all unless given")
    options = parser.parse_args()
    with NatsServer() as nats, PostgresServer() as postgres:
        for way, kind in itertools.product(options.ways or runs, options.store or FAULTS):
            with tempfile.TemporaryDirectory() as folder:
                uvloop.run(runs[way](kind, options, Path(folder), nats, postgres))


if __name__ == "__main__":
    main()
