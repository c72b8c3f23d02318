"""A public name is kept for good, so adding or losing one must be deliberate."""

import subprocess
import sys

import unknot

PUBLIC = {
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
    "SLA",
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
}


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
    assert {"cyclopts", "pydantic", "rich", "unknot.cli"}.isdisjoint(loaded)
