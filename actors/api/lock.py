"""The public lock, whose waits stand in the wait graph."""

from unknot.actors.waits.lock import RWLock

__all__ = ["RWLock"]
