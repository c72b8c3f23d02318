"""What the domains of one federation have in common: settings, subscribers and shutdown."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from unknot.actors.chain import Chain
from unknot.actors.tracer import Tracer
from unknot.policies.events import Event
from unknot.policies.recovery.settings import Recovery

if TYPE_CHECKING:
    from unknot.actors.api.federation import Federation

log = logging.getLogger("unknot")


class Hub:
    def __init__(self, federation: "Federation", recovery: Recovery, shutdown: float) -> None:
        self.federation = federation
        self.recovery = recovery
        self.shutdown = shutdown
        self.new_task: Callable[..., asyncio.Task[Any]] = asyncio.Task
        """Not `create_task`: an eager task factory would run a turn inside its caller."""
        self.tracer: Tracer | None = None
        self.uninstrument: Callable[[], None] | None = None
        self.plain = True
        """Neither closing nor traced, so that a call's fast paths have one flag to test."""
        self.closing = False
        self.closing_since = 0.0
        self.stopping_actors = False
        self.local_domains: set[str] = set()
        self.spawn_order = itertools.count()
        self.subscribers: dict[object, Callable[[Event], object]] = {}

    def trace_with(self, tracer: Tracer | None) -> None:
        self.tracer, self.plain = tracer, tracer is None and not self.closing

    def begin_closing(self, now: float) -> None:
        self.closing, self.closing_since, self.plain = True, now, False

    def is_finishing(self, chain: Chain) -> bool:
        """Whether a chain is work that a closing federation has accepted, or began itself."""
        return chain.origin in self.local_domains or chain.born <= self.closing_since

    def publish(self, event: Event) -> None:
        if event.noteworthy:
            log.warning("%s in %s: %s", event.kind, event.domain, _details(event))
        for subscriber in list(self.subscribers.values()):
            try:
                subscriber(event)
            except Exception:
                log.exception("a subscriber raised on %s", event.kind)


def _details(event: Event) -> str:
    """`repr` keeps a line break in another domain's text from forging a line of the log."""
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in asdict(event).items()
        if name not in ("time", "domain")
    )
