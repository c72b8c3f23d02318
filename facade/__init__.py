"""Actors across trust domains, with deadlocks broken and promises kept.

The names exported here are public. `unknot.actors`, and most of `unknot.policies` and
`unknot.transport`, are not: docs/reference.md lists what is.
"""

from unknot.actors.actor import Actor
from unknot.actors.admission.proposing import (
    contract,
    delegate,
    published_envelope,
    residual_capacity,
)
from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation, run
from unknot.actors.api.snapshot import Snapshot
from unknot.actors.chain import call_options
from unknot.actors.lifecycle import Restart
from unknot.actors.lock import RWLock
from unknot.actors.ref import stop, tell
from unknot.policies.admission.settings import Admission
from unknot.policies.events import Event
from unknot.policies.recovery.settings import Recovery
from unknot.transport.admission import (
    SLA,
    ArrivalBound,
    Evictable,
    PublishedEnvelope,
    ReducedConcurrency,
    RelaxedDeadline,
    ResidualCapacity,
)
from unknot.transport.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlineExceeded,
    DeadlockError,
    DomainUnreachable,
    Evicted,
    HopLimitExceeded,
    InvalidCall,
    RecoveryInterlockError,
    RemoteError,
    SLALoadAssumptionUncertifiable,
    UnknotError,
)

__all__ = [
    "SLA",
    "Actor",
    "ActorNotFound",
    "ActorStopped",
    "Admission",
    "ArrivalBound",
    "CallDenied",
    "DeadlineExceeded",
    "DeadlockError",
    "Domain",
    "DomainUnreachable",
    "Event",
    "Evictable",
    "Evicted",
    "Federation",
    "HopLimitExceeded",
    "InvalidCall",
    "PublishedEnvelope",
    "RWLock",
    "Recovery",
    "RecoveryInterlockError",
    "ReducedConcurrency",
    "RelaxedDeadline",
    "RemoteError",
    "ResidualCapacity",
    "Restart",
    "SLALoadAssumptionUncertifiable",
    "Snapshot",
    "UnknotError",
    "call_options",
    "contract",
    "delegate",
    "published_envelope",
    "residual_capacity",
    "run",
    "stop",
    "tell",
]
