"""Actors across trust domains, with deadlocks broken and promises kept.

The names exported here are public. `unknot.actors`, and most of `unknot.policies` and
`unknot.transport`, are not: docs/reference.md lists what is.
"""

from unknot.actors.api.actor import Actor, reader
from unknot.actors.api.admission import contract, delegate, published_envelope, residual_capacity
from unknot.actors.api.calls import call_options, group, stop, tell
from unknot.actors.api.context import CallInfo, current_call, spend
from unknot.actors.api.domain import Client, Domain, Restart
from unknot.actors.api.durable import DurableActor, Log, ScheduledCallInfo, once, scheduled_calls
from unknot.actors.api.federation import Federation, run
from unknot.actors.api.lock import RWLock
from unknot.actors.api.quota import Grant, Quota, reserve
from unknot.actors.api.retrying import retrying
from unknot.actors.api.runs import (
    Retracted,
    Run,
    RunStatus,
    emit,
    receive,
    resumable,
    sleep,
    start,
    step,
)
from unknot.actors.api.snapshot import Snapshot
from unknot.core.errors import (
    ActorNotFound,
    ActorStopped,
    AlreadyRan,
    BudgetExceeded,
    CallDenied,
    DeadlineExceeded,
    DeadlockError,
    DomainUnreachable,
    Evicted,
    HopLimitExceeded,
    InvalidCall,
    RecoveryInterlockError,
    RemoteError,
    RunCancelled,
    RunNotFound,
    RunPaused,
    SLALoadAssumptionUncertifiable,
    StoreError,
    UnknotError,
)
from unknot.core.events import Event
from unknot.core.terms import (
    SLA,
    ArrivalBound,
    Evictable,
    PublishedEnvelope,
    ReducedConcurrency,
    RelaxedDeadline,
    ResidualCapacity,
)
from unknot.policies.admission.settings import Admission
from unknot.policies.recovery.settings import Recovery

__all__ = [
    "SLA",
    "Actor",
    "ActorNotFound",
    "ActorStopped",
    "Admission",
    "AlreadyRan",
    "ArrivalBound",
    "BudgetExceeded",
    "CallDenied",
    "CallInfo",
    "Client",
    "DeadlineExceeded",
    "DeadlockError",
    "Domain",
    "DomainUnreachable",
    "DurableActor",
    "Event",
    "Evictable",
    "Evicted",
    "Federation",
    "Grant",
    "HopLimitExceeded",
    "InvalidCall",
    "Log",
    "PublishedEnvelope",
    "Quota",
    "RWLock",
    "Recovery",
    "RecoveryInterlockError",
    "ReducedConcurrency",
    "RelaxedDeadline",
    "RemoteError",
    "ResidualCapacity",
    "Restart",
    "Retracted",
    "Run",
    "RunCancelled",
    "RunNotFound",
    "RunPaused",
    "RunStatus",
    "SLALoadAssumptionUncertifiable",
    "ScheduledCallInfo",
    "Snapshot",
    "StoreError",
    "UnknotError",
    "call_options",
    "contract",
    "current_call",
    "delegate",
    "emit",
    "group",
    "once",
    "published_envelope",
    "reader",
    "receive",
    "reserve",
    "residual_capacity",
    "resumable",
    "retrying",
    "run",
    "scheduled_calls",
    "sleep",
    "spend",
    "start",
    "step",
    "stop",
    "tell",
]
