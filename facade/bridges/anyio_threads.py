"""Whether the task that started one of anyio's worker threads has given up on it.

anyio holds a cancelled task until its thread returns, so a thread that blocks has to find out. Its
public `check_cancelled` sees cancel scopes, but not `Task.cancel`, which pydantic-ai uses. For that
this file reads anyio's private names. Where one is missing, the thread just sees less.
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
    anyio.from_thread.check_cancelled()  # first, since a scope absorbs only its own error
    if hasattr(scope, "_host_task") and _task_has_given_up(scope):
        raise asyncio.CancelledError


def _task_has_given_up(scope: Any) -> bool:
    task: asyncio.Task[Any] | None = scope._host_task
    if task is None:  # it has left the scope, and abandoned the thread
        return True
    # Cancellations from before the thread do not count: the task may have started it to clean up.
    inner_scopes = tuple(getattr(scope, "_child_scopes", ()))
    around_thread = next((each for each in inner_scopes if each._host_task is task), scope)
    cancellations = task.cancelling()
    return cancellations > getattr(around_thread, "_cancelling_at_enter", cancellations)
