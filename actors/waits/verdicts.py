"""What the caller of a victim is told."""

from unknot.actors.kernel.call import Call
from unknot.core.errors import DeadlockError
from unknot.core.recovery import Verdict

IN_SETUP = "(setup)"
"""The name under which a domain's `setup` stands in a knot."""

_MAX_STEPS_NAMED = 40


def deadlock_error(verdict: Verdict) -> DeadlockError:
    target = verdict.target
    steps = [str(step) for step in verdict.cycle]
    if (unnamed := len(steps) - _MAX_STEPS_NAMED) > 0:
        half = _MAX_STEPS_NAMED // 2
        steps[half:-half] = [f"({unnamed} more)"]
    blocker = verdict.cycle[0].address if verdict.cycle else target.address
    advice = (
        "or try again after this turn has ended"
        if verdict.retryable
        else "since the same call would deadlock again (reentrant=True lets a chain call back)"
    )
    if any(step.address.endswith(f"/{IN_SETUP}") for step in verdict.cycle):
        advice = "or call later: a domain takes no calls until its `setup` returns"
    return DeadlockError(
        f"deadlock: {' -> '.join([*steps, str(target)])}. {target} gave way and never ran. "
        f"{blocker} is waiting for you; answer without it, {advice}",
        cycle=(step.address for step in verdict.cycle),
        retryable=verdict.retryable,
    )


def self_call_error(turn: Call, call: Call) -> DeadlockError:
    return DeadlockError(
        f"deadlock: {turn.label} called {call.label} through a ref, and holds the only slot. "
        f"Await self.{call.method}(...) directly, use tell, or spawn with reentrant=True",
        cycle=[turn.address],
        retryable=False,
    )


def operator_error(label: str, tool: str, started: bool | None) -> DeadlockError:
    return DeadlockError(
        f"{label} was failed by an operator's {tool}(), to free what waited on it. "
        "Answer without it, or try again",
        started=started,
    )
