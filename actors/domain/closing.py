"""How far a federation's shutdown has come. Only the shutdown changes it."""

from unknot.actors.kernel.chain import Chain


class Closing:
    __slots__ = ("_began_at", "_own_domains", "begun", "seconds", "stops_actors")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        """How long accepted work, or one `on_stop`, may take."""
        self.begun = False
        """No new work is accepted."""
        self.stops_actors = False
        """No actor can be spawned."""

    def begin(self, now: float, own_domains: frozenset[str]) -> None:
        self.begun, self._began_at, self._own_domains = True, now, own_domains

    def begin_stopping_actors(self) -> None:
        self.stops_actors = True

    def lets_finish(self, chain: Chain) -> bool:
        """Whether the chain began before the shutdown did, or in this federation."""
        return chain.origin in self._own_domains or chain.born <= self._began_at
