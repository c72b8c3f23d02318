"""A burst that outlasts the window: why a trailing average cannot keep an SLA, and what can.

One stream of tasks is offered to four slots, in virtual time. For five minutes the load climbs, to
twice their capacity. It goes first to an executor that follows the 60 s rule, then to unknot's.
"""

import asyncio
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

import unknot
from unknot import SLA, Actor, Admission, RelaxedDeadline, delegate
from unknot.testing import simulate

SLOTS, MEAN_SERVICE, DEADLINE, WINDOW = 4, 8.0, 60.0, 60.0
MINUTES, BURST = 18, range(9, 14)
CALM_LOAD, PEAK_LOAD = 0.6, 2.0


@dataclass
class Task:
    arrival: float
    seconds: float
    fate: str = "refused"
    promised: float = DEADLINE
    took: float = 0.0
    published_p99: float = 0.0


class TooBusy(Exception):
    pass


class Worker(Actor):
    async def work(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class SixtySecondRule(Actor):
    """Accepts a task if its mean service time and the last minute's mean wait fit the deadline."""

    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(SLOTS)
        self.finished: deque[tuple[float, float, float]] = deque(maxlen=1000)

    async def work(self, seconds: float, deadline: float) -> None:
        waits = [wait for ended, wait, _ in self.finished if ended > now() - WINDOW]
        if MEAN_SERVICE + sum(waits) / max(1, len(waits)) > deadline:
            raise TooBusy
        arrived = now()
        async with self.slots:
            wait = now() - arrived
            await asyncio.sleep(seconds)
        self.finished.append((now(), wait, seconds))

    async def published_p99(self) -> float:
        """Of service times, which a queue does not change. In so few samples it is the longest."""
        return max((took for ended, _, took in self.finished if ended > now() - WINDOW), default=0)


def now() -> float:
    return asyncio.get_running_loop().time()


def make_tasks() -> list[Task]:
    rng, tasks, arrival = random.Random(1), [], 0.0
    while arrival < 60 * MINUTES:
        tasks.append(Task(arrival, rng.gammavariate(4, MEAN_SERVICE / 4)))
        climb = (arrival / 60 - BURST.start) / len(BURST) if arrival // 60 in BURST else 0
        load = CALM_LOAD + climb * (PEAK_LOAD - CALM_LOAD)
        arrival += rng.expovariate(load * SLOTS / MEAN_SERVICE)
    return tasks


async def offer_all(offer) -> list[Task]:
    async def follow(task: Task) -> None:
        await asyncio.sleep(task.arrival)
        began = now()
        try:
            await offer(task)
            task.took = now() - began
            task.fate = "on time" if task.took <= task.promised else "missed"
        except unknot.DeadlineExceeded:
            task.fate = "missed"
        except (TooBusy, unknot.SLALoadAssumptionUncertifiable):
            task.fate = "refused"

    tasks = make_tasks()
    await asyncio.gather(*map(follow, tasks))
    return tasks


async def under_the_rule(federation, padding: float = 1) -> list[Task]:
    domain = await federation.domain("executor")
    executor = await domain.spawn(SixtySecondRule, "worker", concurrency=1000)

    async def offer(task: Task) -> None:
        task.promised, task.published_p99 = padding * DEADLINE, await executor.published_p99()
        await executor.work(task.seconds, task.promised)

    return await offer_all(offer)


async def certified(federation, padding: float = 1, take_counters: bool = False) -> list[Task]:
    domain = await federation.domain("executor")
    executor = await domain.spawn(Worker, "worker", concurrency=SLOTS, admission=Admission())

    async def offer(task: Task) -> None:
        def accept(counter) -> bool:
            if taken := take_counters and isinstance(counter, RelaxedDeadline):
                task.promised = counter.deadline
            return taken

        task.promised = padding * DEADLINE
        await delegate(executor.work, SLA(task.promised), accept=accept)(task.seconds)

    return await offer_all(offer)


def show_minutes(rule: list[Task], ledger: list[Task]) -> None:
    print(f"Every task has {DEADLINE:g} s. By the minute of arrival, with * for the burst:\n")
    print(f"{'':16}{'the 60 s rule':^34}{'certified':^18}".rstrip())
    print("minute   offered  published p99  missed  refused   missed  refused")
    for minute in range(BURST.start - 2, MINUTES):
        theirs, ours = ([t for t in run if t.arrival // 60 == minute] for run in (rule, ledger))
        first, second = (Counter(task.fate for task in run) for run in (theirs, ours))
        print(
            f"{minute:5}{'*' if minute in BURST else ' '}{len(theirs):10}"
            f"{max(task.published_p99 for task in theirs):13.0f} s"
            f"{first['missed']:8}{first['refused']:9}{second['missed']:9}{second['refused']:9}"
        )


def show_totals(runs: dict[str, list[Task]]) -> None:
    print(f"\n{'':28}missed  refused  promised more than {DEADLINE:g} s  done within it")
    for name, tasks in runs.items():
        fates = Counter(task.fate for task in tasks)
        longer = sum(task.fate != "refused" and task.promised > DEADLINE for task in tasks)
        prompt = sum(task.fate == "on time" and task.took <= DEADLINE for task in tasks)
        print(f"{name:28}{fates['missed']:6}{fates['refused']:9}{longer:25}{prompt:16}")


def main() -> None:
    runs = {
        "60 s rule": simulate(under_the_rule),
        "60 s rule, padded 2x": simulate(partial(under_the_rule, padding=2)),
        "certified": simulate(certified),
        "certified, padded 2x": simulate(partial(certified, padding=2)),
        "certified, taking counters": simulate(partial(certified, take_counters=True)),
    }
    show_minutes(runs["60 s rule"], runs["certified"])
    show_totals(runs)
    print("\nPadding weakens every promise. A counter weakens only one that could not be kept.")


if __name__ == "__main__":
    main()
