"""Every decision, as synchronous code that takes a message and the time and returns effects."""

from unknot.policies.recovery.coordinator import RecoveryCoordinator

__all__ = ["RecoveryCoordinator"]
