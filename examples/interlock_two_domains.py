"""Between two domains the interlock comes and goes. This measures how often, for several timings.

It needs each detector to send its abort before the other's arrives. So its rate follows how far
apart the two knots form, compared with the time that a message takes.
"""

import asyncio
import logging
from collections import defaultdict
from functools import partial

from interlock_three_domains import settings, start_jobs

from unknot import Event, Federation
from unknot.testing import Faults, simulate

SEEDS = 60
TIMINGS = [  # scan interval, least and greatest link delay, and how far apart the knots may form
    (0.5, (0.020, 0.025), 0.0),
    (0.5, (0.020, 0.025), 0.1),
    (0.5, (0.020, 0.025), 0.2),
    (0.5, (0.020, 0.025), 0.5),
    (0.5, (0.001, 0.005), 0.0),
    (0.1, (0.020, 0.025), 0.2),
]


async def scenario(spread: float, federation: Federation) -> list[Event]:
    events: list[Event] = []
    federation.subscribe(events.append)
    jobs = await start_jobs(federation, ["alpha", "beta"], spread)
    while (await asyncio.wait(jobs, timeout=1))[1]:
        if any(event.kind == "recovery.interlocked" for event in events):
            for job in jobs:
                job.cancel()
    return events


def measure(
    mode: str, scan: float, delay: tuple[float, float], spread: float
) -> tuple[float, float]:
    """The share of runs that interlock, and of scan windows with a detection that have two."""
    interlocks, fired = 0, defaultdict(set)
    for seed in range(SEEDS):
        events = simulate(
            partial(scenario, spread),
            seed=seed,
            faults=Faults(delay),
            recovery=settings(mode, scan),
        )
        interlocks += any(event.kind == "recovery.interlocked" for event in events)
        for event in events:
            if event.kind == "deadlock.detected":
                fired[seed, event.time // scan].add(event.domain)
    return interlocks / SEEDS, sum(len(domains) == 2 for domains in fired.values()) / len(fired)


def main() -> None:
    row = "{:>7} {:>9} {:>12} {:>11} {:>11} {:>13}  {}".format
    print(f"{SEEDS} seeds for each timing. * marks an intermittent interlock: 30 to 60% of runs.")
    print(
        row("scan", "link", "knots apart", "both fired", "interlock", "with tickets", "").rstrip()
    )
    for scan, delay, spread in TIMINGS:
        rate, both = measure("autonomous", scan, delay, spread)
        with_tickets, _ = measure("ticketed", scan, delay, spread)
        link = f"{delay[0] * 1000:g}-{delay[1] * 1000:g} ms"
        timing = f"{scan * 1000:g} ms", link, f"<= {spread * 1000:g} ms"
        shares = (f"{share:.0%}" for share in (both, rate, with_tickets))
        print(row(*timing, *shares, "*" if 0.3 <= rate <= 0.6 else "").rstrip())


if __name__ == "__main__":
    logging.getLogger("unknot").setLevel(logging.ERROR)  # the alarms are counted instead
    main()
