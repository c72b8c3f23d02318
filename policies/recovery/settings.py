"""The settings of detection and recovery."""

from typing import Literal, get_args

from msgspec import Struct

from unknot.core.address import check_domain_name
from unknot.core.checks import require_positive, require_type
from unknot.core.errors import RecoveryInterlockError

ModeName = Literal["ticketed", "coordinated", "detect", "off", "autonomous"]

LEASE_IN_TIMEOUTS = 2.5
ROUND_TRIPS_PER_TIMEOUT = 4
"""A claim may wait for a younger one to finish: two round trips each, for claim and abort."""
MAX_TIMEOUT_STRETCH = 8
DEFAULT_GRACE = 30.0
DEFAULT_COORDINATOR = "coordinator"


class _Mode(Struct, frozen=True):
    """The one field of `Recovery` that may be given by position."""

    mode: ModeName = "ticketed"


class Recovery(_Mode, frozen=True, kw_only=True):
    """How a federation looks for deadlocks and what it does about them. Times are in seconds.

        Federation(recovery=Recovery("detect", grace=10))

    Args:
        mode: `"ticketed"` breaks each knot by failing one call that has not started.
            `"coordinated"` does the same over a link with one lane. `"detect"` only reports knots,
            and `"off"` does not look for them. `"autonomous"` reproduces the interlock.
        probe_after: How long a call must be queued behind one turn before its waits are followed.
        scan_interval: The longest gap between two probes of a wait that lasts.
        timeout: How long another domain may take to answer a recovery message. It must cover four
            round trips. A pin lasts for 2.5 times as long.
        grace: How long a knot stands before it is broken, if one of its waits is presumed and so
            may yet end by itself. With None, such a knot is reported and never broken.
        unsafe: Allow settings under which recoveries can wait on each other for ever.
        coordinator: The domain that gives out tokens in the coordinated mode. By default the
            federation starts one for the purpose, named "coordinator".

    Raises:
        ValueError: The mode is unknown, a time is out of range, or `scan_interval` is below
            `probe_after`.
        TypeError: A setting has the wrong type.
        RecoveryInterlockError: The settings are unsafe, and `unsafe` is False.
    """

    probe_after: float = 0.002
    scan_interval: float = 0.5
    timeout: float = 2.0
    grace: float | None = DEFAULT_GRACE
    unsafe: bool = False
    coordinator: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(ModeName):
            modes = ", ".join(map(repr, get_args(ModeName)))
            raise ValueError(f"{self.mode!r} is not a recovery mode: use one of {modes}")
        require_positive("probe_after", self.probe_after)
        require_positive("scan_interval", self.scan_interval)
        require_positive("timeout", self.timeout)
        if self.grace is not None:
            require_positive("grace", self.grace, or_zero=True)
        require_type("unsafe", self.unsafe, bool)
        if self.coordinator is not None:
            check_domain_name(self.coordinator)
        if self.mode == "autonomous" and not self.unsafe:
            raise RecoveryInterlockError(
                "in the autonomous mode domains' recoveries can wait on each other for ever: use "
                "'ticketed' or 'coordinated', or pass unsafe=True to reproduce the interlock"
            )
        if self.scan_interval < self.probe_after:
            raise ValueError(
                f"scan_interval ({self.scan_interval}) is the longest gap between probes, so it "
                f"cannot be below probe_after ({self.probe_after}): raise it"
            )
        if self.timeout <= self.probe_after and not self.unsafe:
            raise RecoveryInterlockError(
                f"timeout ({self.timeout}) must exceed probe_after ({self.probe_after}), or "
                "recoveries time out before they can take turns: raise timeout"
            )


def check_round_trip(settings: Recovery, round_trip: float) -> None:
    """Raise `RecoveryInterlockError` if the timeout is too short for a link's round trip."""
    needed = ROUND_TRIPS_PER_TIMEOUT * round_trip
    if settings.timeout < needed and not settings.unsafe and settings.mode != "off":
        raise RecoveryInterlockError(
            f"timeout ({settings.timeout}) is too short for a link whose round trip takes up to "
            f"{round_trip:g} s: recoveries would time out taking turns. Use {needed:g} or more"
        )
