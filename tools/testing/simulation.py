"""One seeded run of a scenario in virtual time."""

import asyncio
import inspect
import random
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from unknot.actors.api.federation import Federation
from unknot.actors.api.snapshot import Snapshot
from unknot.actors.api.support import has_deadlines, is_runtime_timer
from unknot.core.address import domain_of
from unknot.core.checks import require_async, require_count, require_positive, require_type
from unknot.core.events import CallLost, Event
from unknot.policies.recovery.settings import DEFAULT_GRACE, Recovery, check_round_trip
from unknot.testing.faults import BadSetUp, Faults
from unknot.testing.federation import SimulatedFederation
from unknot.testing.loop import SeededLoop
from unknot.testing.network import SimulatedNetwork
from unknot.transport.reliable.session import Session

T = TypeVar("T")
Scenario = Callable[[Federation], Awaitable[T]]

NO_FAULTS = Faults()
DEFAULT_RECOVERY = Recovery()
DEFAULT_LIMIT = 2 * 86_400.0

_MAX_WAITS_SHOWN = 40
_UNWIND_SECONDS = 5.0
_MAX_PASSES_AT_ONE_INSTANT = 2_000_000


class SimulationFailed(AssertionError):
    """The scenario hung, spun, ran past its limit or lost an error. The message shows its waits.

    Attributes:
        problem: What went wrong, in one line.
        seed: The seed that repeats the run.
        snapshot: The federation at that moment, with who waited for whom.
    """

    def __init__(self, problem: str, seed: int, snapshot: Snapshot) -> None:
        waits = snapshot.waits
        lines = [
            f"  {wait.caller} -> {wait.callee}.{wait.method} ({wait.state})"
            for wait in waits[:_MAX_WAITS_SHOWN]
        ]
        if len(waits) > _MAX_WAITS_SHOWN:
            lines.append(f"  and {len(waits) - _MAX_WAITS_SHOWN} more")
        graph = "\n".join(["The wait graph:", *lines]) if waits else "No call was waiting."
        super().__init__(f"seed {seed}: {problem}\n{graph}")
        self.problem, self.seed, self.snapshot = problem, seed, snapshot


def simulate(
    scenario: Scenario[T],
    *,
    seed: int = 0,
    faults: Faults = NO_FAULTS,
    recovery: Recovery = DEFAULT_RECOVERY,
    limit: float = DEFAULT_LIMIT,
    errors: Collection[type[Exception]] = (),
    carry: Collection[ContextVar[Any]] = (),
) -> T:
    """Run `await scenario(federation)` in virtual time, and return its result.

        def test_checkout():
            assert simulate(scenario, seed=7, faults=Faults(loss=0.1)) == "paid"

    Args:
        scenario: An async function that starts its domains in the federation that it is given.
        seed: Decides the schedule, the faults and the `random` module. One seed gives one run.
        faults: What goes wrong in the network and the store. By default nothing does.
        recovery, errors, carry: As for `Federation`.
        limit: The virtual seconds after which the run fails.

    Raises:
        SimulationFailed: The scenario hung, spun, ran past `limit` or caused a `call.lost` event.
        TypeError, ValueError: A setting is wrong, or a fault names a domain that never starts.
        RecoveryInterlockError: The recovery timeout is too short for the network's delay.
        RuntimeError: An event loop is already running.
        Exception: Whatever the scenario raises, with the seed in a note.
    """
    return Simulation(scenario, seed, faults, recovery, limit, errors=errors, carry=carry).run()


class Simulation(Generic[T]):
    """One run of a scenario, which is watched for hangs, spins and lost errors."""

    def __init__(
        self,
        scenario: Scenario[T],
        seed: int,
        faults: Faults,
        recovery: Recovery,
        limit: float,
        **settings: Any,
    ) -> None:
        _check_scenario(scenario)
        require_count("seed", seed, least=0)
        require_type("faults", faults, Faults)
        require_type("recovery", recovery, Recovery)
        require_positive("limit", limit)
        check_round_trip(recovery, 2 * faults.delay[1])
        if _is_loop_running():
            raise RuntimeError("a simulation runs its own loop: start it from a plain `def` test")
        self.observers: list[Callable[[Event], object]] = []
        self.allow_lost_calls = False
        self._scenario = scenario
        self._seed = seed
        self._faults = faults
        self._recovery = recovery
        self._limit = limit
        self._settings = settings
        self._rng = random.Random(seed)
        self._failure: BaseException | None = None
        self._completed_at_last_spin = -1
        self._main: asyncio.Future[T] | None = None

    def run(self) -> T:
        with _seeded_random(self._seed), asyncio.Runner(loop_factory=self._new_loop) as runner:
            try:
                result = runner.get_loop().run_until_complete(self._run())
            except (Exception, asyncio.CancelledError) as error:
                if self._failure is None:
                    error.add_note(f"in the simulation with seed {self._seed}")
                    raise
        if self._failure is not None:
            raise self._failure
        self._check_fault_domains()
        return result

    def domains(self) -> list[str]:
        return sorted(set(map(domain_of, self._network.known)))

    def _check_fault_domains(self) -> None:
        """A misspelt name would pass for an app that survives the fault."""
        named = [name for partition in self._faults.partitions for name in partition.domains]
        for name in [*named, *(crash.domain for crash in self._faults.crashes)]:
            if name not in self.domains():
                known = ", ".join(self.domains()) or "none"
                raise BadSetUp(
                    f"the faults name a domain {name!r} that the scenario never starts; "
                    f"it starts: {known}"
                )

    def _new_loop(self) -> SeededLoop:
        self._loop = SeededLoop(self._rng)
        return self._loop

    async def _run(self) -> T:
        self._network = network = SimulatedNetwork(self._faults, self._rng)
        self._federation = federation = SimulatedFederation(
            self._recovery, network, self._seed, **self._settings
        )
        for observer in (*self.observers, self._on_event):
            federation.subscribe(observer)
        self._loop.when_spinning(self._on_spin)
        async with federation:
            self._main = asyncio.ensure_future(self._scenario(federation))
            helpers = [self._watch(), *map(federation.suffer, self._faults.crashes)]
            tasks = [asyncio.ensure_future(helper) for helper in helpers]
            for task in tasks:
                task.add_done_callback(self._on_helper_done)
            try:
                return await self._main
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, CallLost) and not self.allow_lost_calls:
            where = f"{event.address}.{event.method}"
            self._fail(f"nobody awaited the {event.error_type} from {where}: {event.error}")

    def _on_spin(self, passes: int) -> None:
        """Calls inside a domain take no time, so a run that finishes some gets longer."""
        completed = self._federation.snapshot().counters.completed
        if completed == self._completed_at_last_spin or passes >= _MAX_PASSES_AT_ONE_INSTANT:
            self._fail("it spins without letting any time pass")
        self._completed_at_last_spin = completed

    def _on_helper_done(self, task: asyncio.Future[Any]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self._stop(error)

    def _fail(self, problem: str) -> None:
        self._stop(SimulationFailed(problem, self._seed, self._federation.snapshot()))

    def _stop(self, failure: BaseException) -> None:
        if self._failure is None:
            self._failure = failure
            self._loop.call_soon(self._cancel_scenario)
        elif self._main is not None:
            self._main.cancel()

    def _cancel_scenario(self) -> None:
        """Again and again, since its `finally` may wait for the very thing that hangs."""
        if self._main is not None and self._main.cancel():
            self._loop.call_later(_UNWIND_SECONDS, self._cancel_scenario)

    async def _watch(self) -> None:
        """A hang is a long stretch in which nothing finishes, and only the runtime has timers."""
        recovery, loop = self._recovery, self._loop
        one_attempt = recovery.timeout + recovery.scan_interval
        # Not a round time, at which the app's timer may have rung and not yet been set again.
        patience = (recovery.grace or DEFAULT_GRACE) + 15 * one_attempt + 1e-6
        quiet_before: object = None
        while loop.time() < self._limit:
            await asyncio.sleep(min(patience, self._limit - loop.time()))
            counters = self._federation.snapshot().counters
            expecting = loop.time() < self._faults.last_change() or self._has_own_timers()
            quiet = None if expecting else (counters.completed, counters.deadlocks_broken)
            if quiet is not None and quiet == quiet_before:
                self._fail("it hangs: nothing has finished, and nothing is due to happen")
                return
            quiet_before = quiet
        self._fail(f"it is still running after {self._limit:g} virtual seconds (see `limit`)")

    def _has_own_timers(self) -> bool:
        owners = (getattr(callback, "__self__", None) for callback in self._loop.timer_callbacks())
        return has_deadlines(self._federation) or not all(
            is_runtime_timer(owner) or isinstance(owner, Session | SimulatedNetwork)
            for owner in owners
        )


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _check_scenario(scenario: Scenario[Any]) -> None:
    require_async("a simulation", scenario)
    try:
        inspect.signature(scenario, follow_wrapped=False).bind("federation")
    except NameError:
        pass  # from Python 3.14, an annotation may name what is imported only for type checkers
    except TypeError:
        name = getattr(scenario, "__name__", "scenario")
        raise TypeError(
            f"a scenario takes one argument, the federation to start its domains in: "
            f"write `async def {name}(federation)`"
        ) from None


@contextmanager
def _seeded_random(seed: int) -> Iterator[None]:
    """So that a scenario which uses the `random` module repeats too."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
