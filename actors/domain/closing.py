"""How far a federation's shutdown has come. Only the shutdown changes it."""

from unknot.actors.kernel.chain import Chain
from unknot.core.errors import ActorStopped


class Closing:
    __slots__ = (
        "_began_at",
        "_own_domains",
        "begun",
        "hands_over",
        "seconds",
        "stops_actors",
        "stops_timers",
    )

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        """How long accepted work, or one `on_stop`, may take."""
        self.begun = False
        """No new work is accepted."""
        self.hands_over = False
        """A standby takes the domains over."""
        self.stops_timers = False
        """No timer can be started. In a move this comes only when the partitions are closed."""
        self.stops_actors = False
        """No actor can be spawned."""

    def begin(self, now: float, own_domains: frozenset[str], *, hands_over: bool) -> None:
        self.hands_over = hands_over
        self.begun, self._began_at, self._own_domains = True, now, own_domains

    def stop_timers(self) -> None:
        self.stops_timers = True

    def begin_stopping_actors(self) -> None:
        self.stops_actors = True

    def check_open(self, label: str, chain: Chain | None) -> None:
        """For a call from outside any actor, which may have joined a chain."""
        if self.begun and (chain is None or not self.lets_finish(chain)):
            raise ActorStopped(f"{label} takes no more calls: its federation has shut down")

    def lets_finish(self, chain: Chain) -> bool:
        """Whether the chain began before the shutdown did, or in this federation.

        In a handover every call may, since the border holds those that must not run.
        """
        return self.hands_over or chain.origin in self._own_domains or chain.born <= self._began_at
