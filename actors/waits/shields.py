"""Which tasks run under `asyncio.shield`, so that their calls outlive a turn that fails.

asyncio removes every sign of a shield when it is cancelled, which is just when the sign is needed.
So this module owns a weak set of the futures that have been seen under one.
"""

from typing import Any
from weakref import WeakSet

from unknot.actors.kernel.wait import Task
from unknot.actors.waits.joins import is_shielded_itself, waiters_of

_seen: WeakSet[Any] = WeakSet()


def is_shielded(task: Task | None) -> bool:
    """Whether `task`, or anything that waits for it, is under a shield or was seen under one."""
    return any(remember_if_shielded(future) or future in _seen for future in waiters_of(task))


def remember_if_shielded(future: object) -> bool:
    """Whether a shield is around this very future. It costs a twentieth of `is_shielded`."""
    if shielded := is_shielded_itself(future):
        _seen.add(future)
    return shielded
