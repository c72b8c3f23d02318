"""Errors as plain data and back, by the same rules for a bridge as for a border."""

from unknot.actors.border.failures import describe, revive

__all__ = ["describe", "revive"]
