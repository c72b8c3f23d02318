"""What one admission decision costs, and a whole delegation, counted in plain calls."""

import itertools
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from time import perf_counter

import unknot
from benchmarks.harness import Figure, Finding, Table, check, interleave
from unknot import SLA, Actor, Admission, Federation, delegate
from unknot.core.terms import Terms
from unknot.policies.admission.executor import Accepted, Executor, Refused

SLOTS, QUEUED, HISTORY = 8, 64, 1000
NOW = 2.0 * HISTORY
LAX = Terms(SLA(deadline=30.0))
# Both are due before all that is queued, which makes the ledger check every task in it.
FEASIBLE, TOO_TIGHT = Terms(SLA(deadline=15.0)), Terms(SLA(deadline=7.0))

CALL = "a plain call"
ACCEPTANCE = f"an acceptance, {QUEUED} tasks queued"
REFUSAL = f"a refusal with its counters, {QUEUED} tasks queued"


class Worker(Actor):
    async def work(self, value: int) -> int:
        return value


def decide(executor: Executor, terms: Terms) -> Accepted | Refused:
    return executor.decide(executor.offered("alpha", NOW), "work", terms, NOW)


def busy_executor() -> Executor:
    """It has learned that work takes 0.5 to 1.5 s, and every slot is taken."""
    executor = Executor(Admission(evictable=["work"]), SLOTS, 1024, 0.0, itertools.count())
    for number in range(HISTORY):
        job = executor.plain_job("work")
        executor.started(job, 2.0 * number)
        executor.ended(job, 2.0 * number + 0.5 + number % 11 / 10, finished=True, missed=False)
    for number in range(SLOTS + QUEUED):
        job = decide(executor, LAX).job
        if number < SLOTS:
            executor.started(job, NOW)
    return executor


async def decisions(terms: Terms, expected: list[str], count: int) -> float:
    """Microseconds each. An accepted task is taken out again, off the clock."""
    executor, seconds = busy_executor(), 0.0
    for _ in range(count):
        began = perf_counter()
        decision = decide(executor, terms)
        seconds += perf_counter() - began
        if isinstance(decision, Accepted):
            executor.ended(decision.job, NOW, finished=False, missed=False)
            check("basis", [decision.basis], expected)
        else:
            check("counters", [type(counter).__name__ for counter in decision.counters], expected)
    check("tasks queued", len(executor.ledger.queue), QUEUED)
    return 1e6 * seconds / count


async def calls(call: Callable[[int], Awaitable[int]], count: int) -> float:
    began = perf_counter()
    replies = [await call(number) for number in range(count)]
    seconds = perf_counter() - began
    check("replies", replies, list(range(count)))
    return 1e6 * seconds / count


async def measure(count: int, rounds: int) -> dict[str, list[float]]:
    async with Federation() as federation:
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        plain = await beta.spawn(Worker, "plain")
        near = await beta.spawn(Worker, "executor", concurrency=SLOTS, admission=Admission())
        far_plain, far = alpha.ref(Worker, "beta/plain"), alpha.ref(Worker, "beta/executor")
        counters = ["RelaxedDeadline", "ReducedConcurrency", "Evictable"]
        contenders = {
            CALL: partial(calls, plain.work, 5 * count),
            ACCEPTANCE: partial(decisions, FEASIBLE, ["certified"], count),
            REFUSAL: partial(decisions, TOO_TIGHT, counters, count),
            "a whole delegation": partial(calls, delegate(near.work, LAX.sla), count),
            "a plain call between domains": partial(calls, far_plain.work, count),
            "a whole delegation between domains": partial(
                calls, delegate(far.work, LAX.sla), count
            ),
        }
        samples = await interleave(contenders, rounds)
        (executor,) = federation.snapshot().executors
        check("delegations accepted", executor.capacity.account.accepted, 2 * count * (rounds + 1))
    return samples


def run(quick: bool) -> Iterator[Finding]:
    samples = unknot.run(measure, *((20, 1) if quick else (1000, 11)))
    rows = {
        name: [Figure.of(values), Figure.ratio(values, samples[CALL])]
        for name, values in samples.items()
    }
    yield Table("admission", "The cost of admission", ["µs", "plain calls"], rows)
