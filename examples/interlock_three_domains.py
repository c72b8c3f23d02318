"""Recovery itself deadlocks, for 41 simulated minutes. Then the same scenario in the safe modes.

Each domain's planner and the next domain's reviewer wait for each other, which makes three separate
knots. Reviews are urgent, so each knot's victim is the planner's call, queued in the next domain.
"""

import asyncio
import logging
import random
from dataclasses import dataclass, field

from unknot import Actor, DeadlockError, Event, Federation, Recovery, call_options
from unknot.events import RecoveryInterlocked
from unknot.testing import Faults, simulate

MINUTES = 41
LINKS = Faults(delay=(0.020, 0.025))


class Agent(Actor):
    async def work(self, think: float, peer: str) -> str:
        await asyncio.sleep(think)
        return await self.ref(Agent, peer).advise()

    async def advise(self) -> str:
        return "advice"


async def job(agent: Agent, think: float, peer: str, priority: int) -> None:
    with call_options(priority=priority):
        try:
            await agent.work(think, peer)
        except DeadlockError:
            await asyncio.sleep(random.uniform(0, 3))
            await job(agent, think, peer, priority)


async def start_jobs(
    federation: Federation, names: list[str], spread: float = 0.0
) -> list[asyncio.Task[None]]:
    """Two jobs a domain. The knots form up to `spread` seconds apart."""
    domains = [await federation.domain(name) for name in names]
    planners = [await domain.spawn(Agent, "planner") for domain in domains]
    reviewers = [await domain.spawn(Agent, "reviewer") for domain in domains]
    jobs = []
    for here, name in enumerate(names):
        there, late = (here + 1) % len(names), random.uniform(0, spread)
        jobs.append(job(planners[here], 0.2 + late, f"{names[there]}/reviewer", priority=0))
        jobs.append(job(reviewers[there], 0.1 + late, f"{name}/planner", priority=1))
    return [asyncio.create_task(each) for each in jobs]


@dataclass
class Run:
    events: list[Event] = field(default_factory=list)
    readings: list[tuple[int, int, int]] = field(default_factory=list)
    """While jobs are stuck: the minute, turns completed in it, and recoveries in progress."""
    drains: int = 0
    seconds: float = 0.0

    def count(self, kind: str) -> int:
        return sum(event.kind == kind for event in self.events)


async def scenario(federation: Federation) -> Run:
    """An operator looks once a minute, and drains after an escalation or after 41 minutes."""
    run = Run()
    federation.subscribe(run.events.append)
    jobs = await start_jobs(federation, ["alpha", "beta", "gamma"])
    before = federation.snapshot().counters
    while (await asyncio.wait(jobs, timeout=60))[1]:
        now, minute = federation.snapshot(), len(run.readings) + 1
        completed = now.counters.completed - before.completed
        run.readings.append((minute, completed, len(now.recoveries)))
        if now.counters.escalations > before.escalations or minute >= MINUTES:
            run.drains += 1
            await federation.drain()
        before = now.counters
    await asyncio.gather(*jobs)
    run.seconds = asyncio.get_running_loop().time()
    return run


def settings(mode: str, scan: float = 0.5) -> Recovery:
    """With `probe_after` as long as the scan, a detector looks only once in each scan."""
    unsafe = mode == "autonomous"
    return Recovery(mode, probe_after=scan, scan_interval=scan, timeout=2.0, unsafe=unsafe)


def main() -> None:
    modes = ["autonomous", "detect", "coordinated", "ticketed"]
    runs = {mode: simulate(scenario, faults=LINKS, recovery=settings(mode)) for mode in modes}

    print("Under autonomous recovery:")
    for event in runs["autonomous"].events:
        if isinstance(event, RecoveryInterlocked) and event.domain == "alpha":
            circle = " -> ".join([*event.domains, event.domain])
            print(
                f"  after {event.time:.1f} s the alarm finds aborts waiting in a circle: {circle}"
            )
    for minute, completed, recoveries in runs["autonomous"].readings[::10]:
        print(
            f"  minute {minute:2}: {completed} turns completed, {recoveries} recoveries in progress"
        )

    row = "{:12} {:>11} {:>9} {:>7} {:>6} {:>16}".format
    print("\n" + row("mode", "interlocked", "escalated", "stalled", "drains", "jobs done after"))
    for mode, run in runs.items():
        alarms = [run.count(f"recovery.{kind}") for kind in ("interlocked", "escalated", "stalled")]
        print(row(mode, *alarms, run.drains, f"{run.seconds:.1f} s"))


if __name__ == "__main__":
    logging.getLogger("unknot").setLevel(logging.ERROR)  # the alarms are printed instead
    main()
