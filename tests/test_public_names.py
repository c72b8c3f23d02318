"""A public name is kept for good, so adding or losing one must be deliberate."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import unknot

PUBLIC = {
    "Actor",
    "ActorNotFound",
    "ActorStopped",
    "Admission",
    "ArrivalBound",
    "BudgetExceeded",
    "CallDenied",
    "CallInfo",
    "DeadlineExceeded",
    "DeadlockError",
    "Client",
    "Domain",
    "DomainUnreachable",
    "DurableActor",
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
    "SLA",
    "SLALoadAssumptionUncertifiable",
    "ScheduledCallInfo",
    "Snapshot",
    "StoreError",
    "AlreadyRan",
    "Retracted",
    "Run",
    "RunStatus",
    "emit",
    "receive",
    "resumable",
    "sleep",
    "start",
    "step",
    "RunCancelled",
    "RunNotFound",
    "RunPaused",
    "Log",
    "reader",
    "UnknotError",
    "call_options",
    "contract",
    "current_call",
    "delegate",
    "group",
    "once",
    "published_envelope",
    "residual_capacity",
    "Grant",
    "Quota",
    "reserve",
    "retrying",
    "run",
    "scheduled_calls",
    "spend",
    "stop",
    "tell",
}
OTHER_MODULES = {
    "bridges": "called_back calling_out from_thread tools",
    "bridges.a2a": "AuthRequired File ForeignAgent InputRequired Reply SLA_EXTENSION app client",
    "bridges.mcp": "File Progress Reply Toolbox client server",
    "dashboard": "serve",
    "events": "ActorFailed ActorRestarted CallLost DeadlockBroken DeadlockDetected "
    "DelegationAccepted DelegationEvicted DelegationMissed DelegationRefused DomainStandby "
    "Event MessageRefused "
    "OperatorAborted OperatorCancelled OperatorDrained OperatorResent PausedRun "
    "RecoveryEscalated RecoveryInterlocked RecoverySlow RecoveryStalled "
    "RecoveryThrashing ScheduleCancelled ScheduleDead ScheduleDelivered ScheduleFailed "
    "StateLarge StoreAway StoreBack TurnStallEnded "
    "TurnStalled ValueTrimmed",
    "journal": "Journal",
    "otel": "instrument",
    "policies": "RecoveryCoordinator",
    "testing": "Crash Exploration Faults Finding Partition SimulationFailed explore simulate",
    "transport.nats": "Credentials NatsTransport",
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:a2a")
@pytest.mark.parametrize("module", OTHER_MODULES)
def test_the_public_names_of_other_modules(module):
    names = import_module(f"unknot.{module}").__all__
    assert sorted(names) == OTHER_MODULES[module].split()
    if module != "events":
        reference = (Path(__file__).parents[1] / "docs/reference.md").read_text("utf-8")
        assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_the_public_names():
    exported = {
        name
        for name, value in vars(unknot).items()
        if not name.startswith("_") and not isinstance(value, type(unknot))
    }
    assert set(unknot.__all__) == exported == PUBLIC


def test_importing_the_library_loads_no_command_line_or_optional_package():
    code = "import sys, unknot; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "unknot" in loaded
    optional = "a2a cyclopts mcp nats networkx opentelemetry plotly pydantic rich starlette"
    assert {*optional.split(), "unknot.cli"}.isdisjoint(loaded)
