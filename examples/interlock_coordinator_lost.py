"""The coordinator is cut off. Domains escalate and abort nothing, then recover when it returns."""

import asyncio
import logging

from interlock_three_domains import LINKS, settings, start_jobs

from unknot import Event, Federation
from unknot.events import DeadlockBroken, RecoveryEscalated, RecoveryStalled
from unknot.testing import Faults, Partition, simulate

OUTAGE = 30.0


def show(event: Event) -> None:
    match event:
        case RecoveryEscalated(cycle=cycle, reason=reason):
            print(f"{event.time:5.1f} s  {event.domain} escalates {' <-> '.join(cycle)}: {reason}")
        case RecoveryStalled(in_progress=count):
            print(
                f"{event.time:5.1f} s  {event.domain} raises the alarm: {count} recoveries stalled"
            )
        case DeadlockBroken(victim=victim):
            print(f"{event.time:5.1f} s  {event.domain} aborts the queued call to {victim}")


async def scenario(federation: Federation) -> None:
    federation.subscribe(show)
    jobs = await start_jobs(federation, ["alpha", "beta", "gamma"])
    await asyncio.sleep(OUTAGE)
    aborted = federation.snapshot().counters.deadlocks_broken
    print(f"{OUTAGE:5.1f} s  the coordinator returns; {aborted} calls were aborted without it")
    await asyncio.gather(*jobs)
    print(f"{asyncio.get_running_loop().time():5.1f} s  all {len(jobs)} jobs are done")


if __name__ == "__main__":
    logging.getLogger("unknot").setLevel(logging.ERROR)  # the alarms are printed instead
    outage = Faults(LINKS.delay, partitions=[Partition(["coordinator"], end=OUTAGE)])
    simulate(scenario, faults=outage, recovery=settings("coordinated"))
