"""Events, on their way from a domain to the log, the tracer and the federation's subscribers.

`Subscribers` owns the federation's callbacks, and `DomainEvents` one domain's counters. A domain
that has halted publishes nothing.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.log import log
from unknot.actors.kernel.outcome import text_of
from unknot.actors.kernel.tracer import Tracing
from unknot.actors.kernel.wait import Home
from unknot.policies.events import CallLost, Event, MessageRefused

_MAX_REFUSALS_PER_SECOND = 10


class Subscribers:
    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._callbacks: dict[object, Callable[[Event], object]] = {}

    def add(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Returns what removes it."""
        token = object()
        self._callbacks[token] = callback

        def unsubscribe() -> None:
            self._callbacks.pop(token, None)

        return unsubscribe

    def publish(self, event: Event, about: Chain | None) -> None:
        if self._tracing.tracer is not None:
            self._tracing.tracer.event(event, about)
        if event.noteworthy:
            log.warning("%s in %s: %s", event.kind, event.domain, _details(event))
        for callback in list(self._callbacks.values()):
            try:
                callback(event)
            except Exception:
                log.exception("a subscriber raised on %s", event.kind)


class DomainEvents:
    def __init__(self, home: Home, subscribers: Subscribers) -> None:
        self._home = home
        self._subscribers = subscribers
        self.counts: Counter[str] = Counter()
        """Of each kind of event, and of whatever `count` is given."""
        self._refusals = (0, 0)
        """A second of the loop's clock, and the refusals in it."""

    def emit(self, event: type[Event], about: Chain | None = None, /, **fields: Any) -> None:
        self.publish(event(time=self._home.time(), domain=self._home.name, **fields), about)

    def publish(self, event: Event, about: Chain | None = None) -> None:
        if not self._home.halted:
            self.counts[event.kind] += 1
            self._subscribers.publish(event, about)

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] += amount

    def report_lost(self, address: str, method: str, error: BaseException) -> None:
        if self._home.halted:
            return
        log.error("%s.%s failed, and nobody awaited it", address, method, exc_info=error)
        name = type(error).__name__
        self.emit(CallLost, address=address, method=method, error_type=name, error=text_of(error))

    def report_refused(self, sender: str, reason: str) -> None:
        """Every refusal is counted, but a flood of them must not flood the log."""
        self.count("messages_refused")
        now = int(self._home.time())
        second, count = self._refusals
        self._refusals = (now, count + 1 if second == now else 1)
        if self._refusals[1] <= _MAX_REFUSALS_PER_SECOND:
            self.emit(MessageRefused, sender=sender, reason=reason)


def _details(event: Event) -> str:
    """`repr` keeps a line break in another domain's text from forging a line of the log."""
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in asdict(event).items()
        if name not in ("time", "domain")
    )
