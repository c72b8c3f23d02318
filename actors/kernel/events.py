"""One domain's events and counters. A domain that has halted publishes nothing."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from unknot.actors.kernel.chain import Chain
from unknot.core.address import domain_of
from unknot.core.events import CallLost, Event, MessageRefused
from unknot.core.log import log, text_of

Publish = Callable[[Event, Chain | None], None]

_MAX_REFUSALS_PER_SECOND = 10


class DomainEvents:
    def __init__(self, domain: str, time: Callable[[], float], publish: Publish) -> None:
        self._domain = domain
        self._time = time
        self._publish = publish
        self._muted = True
        self.counts: Counter[str] = Counter()
        """Of each kind of event, and of whatever `count` is given."""
        self._refusals = (0, 0)
        """A second of the loop's clock, and the refusals in it."""

    def mute(self, muted: bool) -> None:
        self._muted = muted

    def emit(self, event: type[Event], about: Chain | None = None, /, **fields: Any) -> None:
        """Make an event of this domain and publish it. `about` places it in a trace."""
        self.publish(event(time=self._time(), domain=self._domain, **fields), about)

    def publish(self, event: Event, about: Chain | None = None) -> None:
        if not self._muted:
            self.counts[event.kind] += 1
            if "~" in event.domain:  # the detector knows its domain by the node's name
                event = replace(event, domain=domain_of(event.domain))
            self._publish(event, about)

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] += amount

    def report_lost(self, address: str, method: str, error: BaseException) -> None:
        """Log an error that nobody awaited, and emit `call.lost`."""
        if self._muted:
            return
        log.error("%s.%s failed, and nobody awaited it", address, method, exc_info=error)
        name = type(error).__name__
        self.emit(CallLost, address=address, method=method, error_type=name, error=text_of(error))

    def report_refused(self, sender: str, reason: str) -> None:
        """Every refusal is counted, but a flood of them must not flood the log."""
        self.count("messages_refused")
        now = int(self._time())
        second, count = self._refusals
        self._refusals = (now, count + 1 if second == now else 1)
        if self._refusals[1] <= _MAX_REFUSALS_PER_SECOND:
            self.emit(MessageRefused, sender=sender, reason=reason)
