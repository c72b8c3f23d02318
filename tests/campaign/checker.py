"""Holds a run to the promises of recovery. It looks inside the runtime, but never acts on it."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from unittest import mock

from tests.campaign import liar
from unknot.actors.domain.watcher import Watcher
from unknot.actors.waits.lock import LockWait


class Violation(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


@dataclass
class Victim:
    wait: object
    moment: int
    time: float
    by: str


class Checker:
    def __init__(self, run, federation, lease):
        self.run, self.oracle, self.lease = run, run.oracle, lease
        self.federations = []
        self.victims = []
        self.events = []
        self.interlock = None
        self.watch(federation)

    def watch(self, federation):
        self.federations.append(federation)
        federation.subscribe(partial(self._on_event, federation))

    def _runtimes(self):
        every = (each for one in self.federations for each in one.__unknot__.domains.values())
        return [runtime for runtime in every if not runtime.home.halted]

    def _on_event(self, federation, event):
        self.events.append(event)
        if event.kind == "deadlock.broken":
            victim = federation.__unknot__.domains[event.domain].view.find(event.call_id)
            if isinstance(victim, LockWait):
                wait = self.run.lock_wait_of[victim.task]
            elif victim.method not in ("perform", "produce"):  # it is not the program's
                return
            else:
                wait = self.run.invocations[victim.args[0]].wait
            self.victims.append(Victim(wait, self.oracle.moment, event.time, event.by))

    def check_safety(self):
        if self.interlock:
            raise Violation("no interlock", self.interlock)
        for invocation in self.run.invocations:
            if invocation.runs > 1:
                raise Violation("at most once", f"a call to {invocation.target} ran twice")
        for index, victim in enumerate(self.victims):
            self._check_victim(victim, self.victims[:index])
        if self.run.made_up_errors:
            raise Violation("no stranger", "a caller took the liar's word that its call gave way")
        for wait, moment in self.run.gave_way:  # a call to oneself fails with no recovery
            if not self.oracle.was_ever_knotted(wait, moment):
                raise Violation("no phantom", f"a bystander's {wait.kind} wait was failed")
        for invocation in self.run.never_started:
            if invocation.runs:
                raise Violation("honest started", f"a call to {invocation.target} did run")

    def _check_victim(self, victim, earlier):
        wait, oracle = victim.wait, self.oracle
        if wait.kind != "lock" and wait.on.runs:
            raise Violation("the victim never ran", f"the call to {wait.on.target} ran")
        if victim.by == liar.NAME:
            raise Violation("no stranger", f"the liar had a call failed at {victim.time:.4f}")
        if not oracle.was_ever_knotted(wait, victim.moment):
            raise Violation("no phantom", f"the victim at {victim.time:.4f} was never in a knot")
        gone = {other.wait for other in earlier}
        # With locks or streams, the caller in a claim can be one task of a turn and not all of it.
        if not self.run.program.features & {"lock", "stream"}:
            gone |= {
                other.wait.activity.turn
                for other in earlier
                if victim.time < other.wait.end_time < other.time + self.lease / 5
            }
        if not oracle.was_ever_knotted(wait, victim.moment, without=gone):
            raise Violation("no second victim", f"the knot at {victim.time:.4f} had had its victim")
        self._check_seniority(victim, earlier)

    def _check_seniority(self, victim, earlier):
        """The victim must be in a knot that no younger chain's wait could have broken."""
        born, oracle = victim.wait.activity.turn.born, self.oracle
        losses = Counter(other.wait.activity.turn for other in earlier)
        if born is None or max(losses.values(), default=0) >= 3:  # that turn may be passed over
            return
        younger = dict(oracle.unstarted_and_younger(born))
        for moment in range(min(victim.moment, victim.wait.end - 1), victim.wait.begin - 1, -1):
            unstarted = {wait for wait, started in younger.items() if moment < started}
            if oracle.on_deadlocked_cycle(victim.wait, moment, unstarted):
                return
        raise Violation("no starvation", f"an older chain gave way at {victim.time:.4f}")

    def watch_recoveries(self):
        """After every step of every detector, look for recoveries that wait in a circle."""
        feed = Watcher._feed

        def feed_and_check(watcher, step):
            feed(watcher, step)
            self._check_no_interlock()

        return mock.patch.object(Watcher, "_feed", feed_and_check)

    def _check_no_interlock(self):
        waits = {}
        for runtime in self._runtimes():
            mode = runtime.watcher.detector.mode
            if (awaited := mode.holding_for()) is not None:
                waits[runtime.home.node] = {awaited}
            for pin in mode.pins.pins.values() if hasattr(mode, "pins") else ():
                for waiter in pin.waiters:
                    waits.setdefault(waiter.rank, set()).add(pin.rank)
        while ends := [waiter for waiter, awaited in waits.items() if not awaited & waits.keys()]:
            for waiter in ends:
                del waits[waiter]
        self.interlock = self.interlock or waits

    async def watch_progress(self, healed_at, bound):
        """Once messages flow, no wait may stay knotted for `bound` with no victim chosen."""
        await asyncio.sleep(healed_at - self.oracle.time())
        before, victims = set(), 0
        while True:
            knotted = self.oracle.knotted_now()
            if knotted & before and victims == len(self.victims):
                raise Violation("no silence", f"a knot stood for {bound} s after the faults")
            before, victims = knotted, len(self.victims)
            await asyncio.sleep(bound)

    def check_nobody_was_given_up(self):
        for event in self.events:
            if event.kind == "recovery.escalated" and "answer" in event.reason:
                raise Violation("no silence", f"gave up on a domain in reach: {event.reason}")

    def check_nothing_is_due(self, tasks):
        for runtime in self._runtimes():
            if runtime.watcher.detector.next_tick() is not None:
                raise Violation("no residue", f"the detector of {runtime.name} still has work")
        if tasks:
            raise Violation("no residue", f"tasks are left: {tasks}")

    def check_no_residue(self):
        for snapshot in (federation.snapshot() for federation in self.federations):
            counters = snapshot.counters
            if snapshot.waits or snapshot.recoveries or counters.pins or counters.queued:
                raise Violation("no residue", snapshot)
        if any(wait.end == math.inf for wait in self.oracle.waits):
            raise Violation("no residue", "a task of the program still waits")
