"""Holds a run to the promises of recovery. It looks inside the runtime, but never acts on it."""

import math
from dataclasses import dataclass

from unknot.actors.lock import LockWait


class Violation(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


@dataclass
class Victim:
    wait: object
    moment: int
    time: float


class Checker:
    def __init__(self, run, federation, lease):
        self.run, self.oracle, self.federation, self.lease = run, run.oracle, federation, lease
        self.victims = []
        self.events = []
        federation.subscribe(self._on_event)

    def _on_event(self, event):
        self.events.append(event)
        if event.kind == "deadlock.broken":
            victim = self.federation._domains[event.domain].view.find(event.call_id)
            if isinstance(victim, LockWait):
                wait = self.run.lock_wait_of[victim.task]
            else:
                wait = self.run.invocations[victim.args[0]].wait
            self.victims.append(Victim(wait, self.oracle.moment, event.time))

    def check_safety(self):
        for invocation in self.run.invocations:
            if invocation.runs > 1:
                raise Violation("at most once", f"a call to {invocation.target} ran twice")
        for index, victim in enumerate(self.victims):
            self._check_victim(victim, self.victims[:index])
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

    def check_no_residue(self):
        snapshot = self.federation.snapshot()
        if (
            snapshot.waits
            or snapshot.recoveries
            or snapshot.counters.pins
            or snapshot.counters.queued
        ):
            raise Violation("no residue", snapshot)
        if any(wait.end == math.inf for wait in self.oracle.waits):
            raise Violation("no residue", "a task of the program still waits")
