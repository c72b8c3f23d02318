"""Lets one of anyio's worker threads see that the task which started it has given up on it.

anyio keeps a cancelled task waiting until its thread returns, so the thread must notice and stop.
anyio's public `check_cancelled` sees a cancelled scope, but not `Task.cancel`, which pydantic-ai
uses. So this file reads anyio's private names. If a later anyio drops one, the thread misses the
cancellation and waits for its call to end.
"""

import asyncio
from typing import Any

import anyio.from_thread


def raise_if_given_up() -> None:
    """Raise `CancelledError` in an anyio worker thread whose result is no longer wanted."""
    thread_state = getattr(anyio.from_thread, "threadlocals", None)
    scope = getattr(thread_state, "current_cancel_scope", None)
    if scope is None:
        return
    # This comes first because a cancelled scope catches only the error that anyio itself raises.
    anyio.from_thread.check_cancelled()
    if hasattr(scope, "_host_task") and _task_has_given_up(scope):
        raise asyncio.CancelledError


def _task_has_given_up(scope: Any) -> bool:
    task: asyncio.Task[Any] | None = scope._host_task
    if task is None:  # the task has left the scope, and abandoned the thread
        return True
    # A task that is already cancelled may start a thread to clean up, so only later cancellations
    # count. The scope that anyio opens around the thread has recorded how many came before.
    inner_scopes = tuple(getattr(scope, "_child_scopes", ()))
    around_thread = next((each for each in inner_scopes if each._host_task is task), scope)
    cancellations = task.cancelling()
    return cancellations > getattr(around_thread, "_cancelling_at_enter", cancellations)
