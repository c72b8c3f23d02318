"""Actors across trust domains, with deadlocks broken and promises kept.

The names exported here are public. `unknot.actors`, and most of `unknot.policies` and
`unknot.transport`, are not: docs/reference.md lists what is.
"""

from unknot.actors.actor import Actor
from unknot.actors.chain import call_options
from unknot.actors.domain import Domain
from unknot.actors.federation import Federation, run
from unknot.actors.lifecycle import Restart
from unknot.actors.lock import RWLock
from unknot.actors.ref import stop, tell
from unknot.actors.snapshot import Snapshot
from unknot.policies.events import Event
from unknot.policies.recovery.settings import Recovery
from unknot.transport.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlineExceeded,
    DeadlockError,
    DomainUnreachable,
    HopLimitExceeded,
    InvalidCall,
    RecoveryInterlockError,
    RemoteError,
    UnknotError,
)

__all__ = [
    "Actor",
    "ActorNotFound",
    "ActorStopped",
    "CallDenied",
    "DeadlineExceeded",
    "DeadlockError",
    "Domain",
    "DomainUnreachable",
    "Event",
    "Federation",
    "HopLimitExceeded",
    "InvalidCall",
    "RWLock",
    "Recovery",
    "RecoveryInterlockError",
    "RemoteError",
    "Restart",
    "Snapshot",
    "UnknotError",
    "call_options",
    "run",
    "stop",
    "tell",
]
