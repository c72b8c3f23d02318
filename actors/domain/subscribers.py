"""A federation's subscribers, to which each event goes after the log and the tracer."""

from collections.abc import Callable

from msgspec.structs import asdict

from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.tracer import Tracing
from unknot.core.events import Event
from unknot.core.log import log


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
        self._tracing.event(event, about)
        if event.noteworthy:
            log.warning("%s in %s: %s", event.kind, event.domain, _details(event))
        for callback in list(self._callbacks.values()):
            try:
                callback(event)
            except Exception:
                log.exception("a subscriber raised on %s", event.kind)


def _details(event: Event) -> str:
    """`repr` keeps a line break in another domain's text from forging a line of the log."""
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in asdict(event).items()
        if name not in ("time", "domain")
    )
