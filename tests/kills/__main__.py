"""Kill two banks at random moments, and check their books: `python -m tests.kills --kills 200`."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import unknot
from tests.kills.trial import Trial
from tests.support.nats_server import NatsServer


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    began = time.monotonic()
    with NatsServer() as server, tempfile.TemporaryDirectory() as folder:
        counts = unknot.run(Trial(server.url, Path(folder), options.seed).run, options.kills)
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    print(f"the books hold: {summary}, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
