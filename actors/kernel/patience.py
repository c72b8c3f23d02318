"""How long a call that nobody awaits is kept while it cannot start: a tell or a compensation."""

from collections.abc import Iterable
from typing import Final

from unknot.actors.kernel.call import BLOCKED, Call
from unknot.actors.kernel.outcome import with_started
from unknot.core.backoff import backoff
from unknot.core.errors import UnknotError

PATIENCE_SECONDS: Final = 300.0
_FIRST_PAUSE: Final = 0.1


def next_pause(waited: float, longest: float = 30.0) -> float:
    """As long as all the pauses before it, so that they double."""
    return backoff(waited / 2, longest, least=_FIRST_PAUSE)


def fail_all_but_tells(waiting: Iterable[Call], error: UnknotError) -> list[Call]:
    """Fail the calls that somebody waits for. Returns the tells that were taken, oldest first."""
    tells = []
    for call in reversed(list(waiting)):  # so that none takes the room that an older one leaves
        if call.kind == "tell" and call.state is not BLOCKED:
            tells.append(call)
        elif call.kind != "hook":
            call.fail(with_started(error, False))
    return tells[::-1]
