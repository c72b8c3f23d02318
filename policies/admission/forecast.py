"""What history says of one task's own running time, set against the time that the task has."""

from msgspec import Struct

from unknot.policies.admission.probes import Probes
from unknot.policies.admission.service import Durations, ServiceModel


class Forecast(Struct, frozen=True):
    """How a task's own running time compares with the time allowed for one milestone."""

    milestone: str
    """What must happen within `allowed` seconds, as words to follow "can take 3 s"."""
    allowed: float
    slow_run: float
    """The running time that is planned for."""
    history: Durations
    risk: float
    """The share of runs that would miss even if they started at once."""
    runs: int
    """How many runs of the method it is drawn from."""
    probes: Probes

    @property
    def laxity(self) -> float:
        return self.allowed - self.slow_run


class Milestone:
    """Owns what is known of the time to one point in a run: its end, or its first item."""

    def __init__(self, words: str) -> None:
        self.model = ServiceModel()
        self._words = words
        self._probes: dict[str, Probes] = {}

    def forecast(
        self, method: str, size: int | None, allowed: float, quantile: float, now: float
    ) -> Forecast:
        known, drift = self.model.estimate(method, size), self.model.drift(now)
        slow_run, risk = drift * known.quantile(quantile), known.share_over(allowed / drift)
        runs = self.model.pool(method).count
        return Forecast(self._words, allowed, slow_run, known, risk, runs, self.probes(method))

    def probes(self, method: str) -> Probes:
        return self._probes.get(method) or self._probes.setdefault(method, Probes())
