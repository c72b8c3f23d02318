"""How a tool hears of the spans of a federation's old chains and failed calls."""

from collections.abc import Iterator
from itertools import islice

from unknot.actors.api.federation import Federation
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.kernel.call import Call, Callee
from unknot.actors.kernel.recorder import Listener, Timed
from unknot.core.address import domain_of

_MAX_QUEUED = 10


class SpanFeed:
    """From now until it is closed, `listener` gets the spans whenever any feed is pumped."""

    def __init__(self, federation: Federation, listener: Listener) -> None:
        self._domains = federation.__unknot__.domains
        self._scheduler, self._listener = federation.__unknot__.scheduler, listener
        self._recorder = self._scheduler.recorder
        self._recorder.listen(listener)

    def nodes(self) -> set[str]:
        """The names of this process's domains, as the ids of their chains begin."""
        return {runtime.home.node for runtime in self._domains.values()}

    def pump(self) -> None:
        self._recorder.hand_over(self._open_calls())

    def close(self) -> None:
        self.pump()
        self._recorder.stop(self._listener)

    def _open_calls(self) -> Iterator[Timed]:
        """The turns that run, the calls that they wait for, and the first behind them."""
        backed_up: dict[Callee, None] = {}
        for turn in self._scheduler.open_work():
            if isinstance(turn, Call) and not (turn.is_run and not turn.mark):
                yield turn
                if turn.mailbox.queued:
                    backed_up[turn.mailbox] = None
                for wait in turn.waits or ():
                    if isinstance(wait, Call | RemoteCall):
                        yield wait
                    if isinstance(wait, RemoteCall) and (callee := self._other_end(wait)):
                        yield callee
        for mailbox in backed_up:
            yield from (call for call in islice(mailbox.waiting(), _MAX_QUEUED) if not call.is_run)

    def _other_end(self, call: RemoteCall) -> Call | None:
        runtime = self._domains.get(domain_of(call.peer))
        return None if runtime is None else runtime.inbound.find(call.key)
