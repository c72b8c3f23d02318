"""Owns the published envelope, a trailing summary for proposers. Admission never reads it."""

from collections import deque

from unknot.core.terms import PublishedEnvelope, ServiceTimes

WINDOW = 60.0

_MAX_SAMPLES = 1024


class Envelope:
    """The trailing record of finished work from which a `PublishedEnvelope` is made."""

    def __init__(self, slots: int, now: float) -> None:
        self._slots = slots
        self._since = now
        self._seconds: deque[list[float]] = deque(maxlen=int(WINDOW) + 1)
        """For each whole second in which work ended: that second, the tasks, and their work."""
        self._samples: dict[str, deque[tuple[float, float]]] = {}

    def note(self, method: str, seconds: float, now: float) -> None:
        if not self._seconds or self._seconds[-1][0] != now // 1:
            self._seconds.append([now // 1, 0, 0.0])
        self._seconds[-1][1] += 1
        self._seconds[-1][2] += seconds
        if method not in self._samples:
            self._samples[method] = deque(maxlen=_MAX_SAMPLES)
        self._samples[method].append((now, seconds))

    def publish(self, now: float) -> PublishedEnvelope:
        recent = [entry for entry in self._seconds if entry[0] >= now - WINDOW]
        span = min(WINDOW, now - self._since) or WINDOW
        methods = {}
        for method, samples in self._samples.items():
            if times := sorted(seconds for ended, seconds in samples if ended >= now - WINDOW):
                methods[method] = ServiceTimes(
                    times[len(times) // 2], times[len(times) * 99 // 100]
                )
        return PublishedEnvelope(
            slots=self._slots,
            window=WINDOW,
            throughput=sum(entry[1] for entry in recent) / span,
            load=min(1.0, sum(entry[2] for entry in recent) / span / self._slots),
            methods=methods,
        )
