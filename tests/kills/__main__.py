"""Kill processes at random moments, and check their work: `python -m tests.kills --kills 200`."""

import argparse
import itertools
import logging
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import unknot
from tests.kills.runs import Runs
from tests.kills.transfers import Transfers
from tests.support.nats_server import NatsServer
from tests.support.postgres_server import PostgresServer

TRIALS = {"transfers": Transfers, "runs": Runs}
STORES = ("sqlite", "postgres")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="for each trial on each store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name, store in itertools.product(options.trials, options.stores):
        began = time.monotonic()
        with NatsServer() as server, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            url = stack.enter_context(PostgresServer()).url() if store == "postgres" else None
            trial = TRIALS[name](server.url, Path(folder), options.seed, url)
            counts = unknot.run(trial.run, options.kills)
        summary = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        print(f"{name} on {store} hold: {summary}, in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
