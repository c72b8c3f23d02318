"""The classes of the events that `Federation.subscribe` delivers, for `isinstance` and `match`."""

from unknot.policies.events import (
    ActorFailed,
    ActorRestarted,
    CallLost,
    DeadlockBroken,
    DeadlockDetected,
    DelegationAccepted,
    DelegationEvicted,
    DelegationMissed,
    DelegationRefused,
    Event,
    MessageRefused,
    RecoveryEscalated,
    RecoveryInterlocked,
    RecoverySlow,
    RecoveryStalled,
    TurnStalled,
)

__all__ = [
    "ActorFailed",
    "ActorRestarted",
    "CallLost",
    "DeadlockBroken",
    "DeadlockDetected",
    "DelegationAccepted",
    "DelegationEvicted",
    "DelegationMissed",
    "DelegationRefused",
    "Event",
    "MessageRefused",
    "RecoveryEscalated",
    "RecoveryInterlocked",
    "RecoverySlow",
    "RecoveryStalled",
    "TurnStalled",
]
