"""The fault campaigns: `python -m tests.campaign --seeds 100000`."""

import argparse
import math
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from rich.progress import track

from tests.campaign.batch import CAMPAIGNS, SHARES, run_batch

BATCH = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", choices=CAMPAIGNS, help="run one campaign, and not all")
    owners = {safeguard: name for name, (_, all_) in CAMPAIGNS.items() for safeguard in all_}
    parser.add_argument("--without", choices=owners, help="take one safeguard out")
    options = parser.parse_args()
    only = owners.get(options.without, options.only)
    if options.only not in (None, only):
        parser.error(f"{options.without} is a safeguard of the campaign {only}")
    if only:
        return run(only, options.seeds, options)
    return max(
        run(name, math.ceil(options.seeds * SHARES.get(name, 1)), options) for name in CAMPAIGNS
    )


def run(campaign, count, options):
    seeds = range(options.first, options.first + count)
    size = min(BATCH, math.ceil(count / options.jobs / 8)) or 1
    batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    totals, violations, began = Counter(), 0, time.monotonic()
    with ProcessPoolExecutor(options.jobs) as pool:
        results = pool.map(partial(run_batch, campaign=campaign, without=options.without), batches)
        for counts, found in track(results, campaign, len(batches), transient=True):
            totals += counts
            violations += len(found)
            for seed, problem in found:
                print(f"seed {seed}: {problem}", flush=True)
    summary = ", ".join(f"{total:,} {name}" for name, total in totals.items())
    seconds = time.monotonic() - began
    print(
        f"{campaign}: {len(seeds):,} seeds, {violations} violations ({summary}) in {seconds:.0f} s"
    )
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
