"""Offers a trace to a real executor, on the real runtime, in virtual time."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from typing import Any

from unknot import (
    SLA,
    Actor,
    Admission,
    DeadlineExceeded,
    Federation,
    Recovery,
    RelaxedDeadline,
    SLALoadAssumptionUncertifiable,
    contract,
    delegate,
    group,
)
from unknot.core.address import parse
from unknot.replay.trace import (
    ADVANCE_EVERY,
    MISSED,
    ON_TIME,
    Advance,
    Agreement,
    Outcomes,
    Trace,
)
from unknot.testing.loop import VirtualLoop

EXECUTOR = "executor/worker"
DEFAULT_ERROR_BUDGET = 0.01

Observer = Callable[[Federation], object]
"""If it returns a context manager, that is left when the work is done, before the shutdown."""


def attach(
    observer: Observer | None, federation: Federation, stack: ExitStack | AsyncExitStack
) -> None:
    """Hand the federation to `observer`. If that returns a context manager, enter it on `stack`."""
    if observer is not None and isinstance(watch := observer(federation), AbstractContextManager):
        stack.enter_context(watch)


def domain_name(proposer: int) -> str:
    """A proposer's domain. It goes by number, since a trace's own names can be any text."""
    return f"proposer-{proposer}"


def handler_name(method: int) -> str:
    """A method's handler, which goes by number too."""
    return f"method_{method}"


def drive(
    trace: Trace,
    slots: int,
    *,
    take_counters: bool = False,
    error_budget: float = DEFAULT_ERROR_BUDGET,
    observer: Observer | None = None,
    advance: Advance | None = None,
    executors: int = 1,
    round_robin: bool = False,
) -> Outcomes:
    """What a real executor does with each task.

    `observer` gets the federation before the first task, on a loop with the trace's clock.

    Several `executors` have `slots` each. Proposers call them as a group, or else in turn.
    """
    replay = _Replay(trace, take_counters, error_budget, executors, round_robin)
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(replay.run(slots, observer, advance))
    return replay.outcomes


async def _work(self: Actor, seconds: float) -> None:
    await asyncio.sleep(seconds)


class _Replay:
    """One run of a trace: it signs the contracts, and offers each task at its time."""

    def __init__(
        self,
        trace: Trace,
        take_counters: bool,
        error_budget: float,
        executors: int,
        round_robin: bool,
    ) -> None:
        self._addresses = [EXECUTOR, *(f"{EXECUTOR}-{number}" for number in range(1, executors))]
        self._round_robin = round_robin
        self._trace, self._take_counters, self._error_budget = trace, take_counters, error_budget
        self._handlers = [handler_name(method) for method in range(len(trace.methods))]
        self._refs: list[Iterator[Any]] = []
        """For each proposer, where its next task goes."""
        self._contracted: dict[tuple[int, int], Callable[[float], Awaitable[None]]] = {}
        self.outcomes = Outcomes(trace)

    async def run(self, slots: int, observer: Observer | None, advance: Advance | None) -> None:
        trace, now = self._trace, asyncio.get_running_loop().time
        worker = type("Worker", (Actor,), dict.fromkeys(self._handlers, _work))
        # The worker calls nobody, so a search for deadlocks would only slow the replay.
        federation = Federation(recovery=Recovery("off"))
        async with federation, AsyncExitStack() as stack:
            home = await federation.domain(parse(EXECUTOR).domain)
            for address in self._addresses:
                name = parse(address).name
                await home.spawn(worker, name, concurrency=slots, admission=Admission())
            for proposer in range(len(trace.proposers)):
                domain = await federation.domain(domain_name(proposer))
                refs: list[Any] = [domain.ref(worker, address) for address in self._addresses]
                in_turn = self._round_robin or len(refs) == 1
                self._refs.append(itertools.cycle(refs if in_turn else [group(refs)]))
            attach(observer, federation, stack)
            unsigned = trace.agreement
            async with asyncio.TaskGroup() as tasks:
                for task, arrival in enumerate(trace.arrival):
                    await asyncio.sleep(arrival - now())
                    if unsigned is not None and arrival >= unsigned.signs_at:
                        await self._sign(unsigned, stack)
                        unsigned = None
                    tasks.create_task(self._offer(task))
                    if advance is not None and not (task + 1) % ADVANCE_EVERY:
                        advance(ADVANCE_EVERY)

    async def _sign(self, agreement: Agreement, contracts: AsyncExitStack) -> None:
        """The proposer settles for a smaller bound, and with none it takes the ordinary test."""
        method = getattr(next(self._refs[agreement.proposer]), self._handlers[agreement.method])
        sla = SLA(agreement.sla.deadline, error_budget=self._error_budget)
        with suppress(SLALoadAssumptionUncertifiable):
            run = await contracts.enter_async_context(
                contract(method, sla, agreement.bound, accept=lambda _: True)
            )
            self._contracted[agreement.proposer, agreement.method] = run

    async def _offer(self, task: int) -> None:
        trace, outcomes = self._trace, self.outcomes
        proposer, method, size = trace.proposer[task], trace.method[task], trace.size[task]

        def accept(counter: object) -> bool:
            if taken := isinstance(counter, RelaxedDeadline):
                outcomes.countered[task] = True
            return taken

        run = self._contracted.get((proposer, method)) or delegate(
            getattr(next(self._refs[proposer]), self._handlers[method]),
            SLA(trace.deadline[task], error_budget=self._error_budget),
            size=None if math.isnan(size) else size,
            accept=accept if self._take_counters else None,
        )
        now = asyncio.get_running_loop().time
        due = now() + trace.deadline[task]
        try:
            await run(trace.service[task])
            # In a group, a task that has moved on gets a new deadline from the next member.
            outcomes.fate[task] = ON_TIME if now() <= due or outcomes.countered[task] else MISSED
        except DeadlineExceeded:
            outcomes.fate[task] = MISSED
        except SLALoadAssumptionUncertifiable:
            outcomes.countered[task] = False
        outcomes.ended[task] = now()
