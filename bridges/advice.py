"""What a model is told about one of our errors.

An error's own message speaks to the programmer who made the very call that failed. A model cannot
change a setting, and an error that escaped from further down was not about its call at all.
"""

from unknot.core.errors import (
    BudgetExceeded,
    DeadlockError,
    HopLimitExceeded,
    SLALoadAssumptionUncertifiable,
    UnknotError,
)

_MAX_ADDRESSES_NAMED = 8
_RAN = "Your call had started, so part of its work may be done."


def advice(error: UnknotError) -> str:
    """The error's name, what happened, and what the model can do next."""
    return f"{type(error).__name__}: {_explain(error)}"


def _explain(error: UnknotError) -> str:
    match error:
        case DeadlockError(started=False, cycle=(blocker, *_)):
            return (
                f"{blocker} is waiting for you; answer without it. Your call never ran, and "
                f"calling again now would deadlock again ({_circle(error)})."
            )
        case DeadlockError(started=True, cycle=(_, *_)):
            retry = ", or try again" if error.retryable else ": it would deadlock again"
            return (
                f"a call further down deadlocked ({_circle(error)}). {_RAN} "
                f"Answer without it{retry}."
            )
        case HopLimitExceeded(started=False):
            return (
                "this task has been handed on too many times, so your call never ran. "
                "Do not hand it on again; answer with what you have."
            )
        case HopLimitExceeded():
            return f"the task was handed on too many times further down. {_RAN} Answer without it."
        case BudgetExceeded():
            ran = f" {_RAN}" if error.started else ""
            return (
                f"the budget for this task does not cover that.{ran} "
                "Do not try again or hand it on; answer with what you have."
            )
        case SLALoadAssumptionUncertifiable(started=True):
            return (
                f"a task further down was refused for lack of capacity. {_RAN} "
                f"Answer without it, or try again in {error.retry_after:.3g} s."
            )
        case SLALoadAssumptionUncertifiable():
            return f"{error}, or answer without it."
    return f"{str(error).rstrip('.')}." + (f" {_RAN}" if error.started else "")


def _circle(error: DeadlockError) -> str:
    named = list(error.cycle[:_MAX_ADDRESSES_NAMED])
    if unnamed := len(error.cycle) - len(named):
        named.append(f"({unnamed} more)")
    return " -> ".join([*named, error.cycle[0]])
