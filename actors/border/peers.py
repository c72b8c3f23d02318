"""The way from a domain to its peers.

It owns the port, and what is known of each peer's release.
"""

import logging
from contextlib import suppress
from typing import Final

from unknot.actors.border import failures
from unknot.actors.border.declared import DeclaredErrors
from unknot.actors.border.failure_log import FailureLog
from unknot.actors.kernel.call import Call
from unknot.core.errors import UnknotError
from unknot.transport.port import Port
from unknot.transport.workload import Failure, Workload

_TRUSTED_SECONDS: Final = 5.0
"""How long a peer's release is taken as known. An idle peer can be replaced unnoticed."""
_MAX_KNOWN: Final = 4096


class Peers:
    def __init__(self, errors: DeclaredErrors) -> None:
        self.port = Port()
        self.errors = errors
        self._failure_log = FailureLog()
        self._reads_exact: dict[str, tuple[bool, float]] = {}

    def send_quietly(self, peer: str, message: Workload) -> None:
        """For what follows a request. If the peer has gone, it has no use for the message."""
        with suppress(UnknotError):
            self.port.send_work(peer, message)

    def send_failure(
        self, peer: str, call_id: str, error: BaseException, call: Call | None = None
    ) -> None:
        """`call` is given if the error may have come from its handler."""
        if call is not None and failures.is_unexpected(error, self.errors):
            # The id is the caller's text, and `repr` keeps it from forging a line of the log.
            what = f"{call.label} raised in call {call_id!r} from domain {call.caller}"
            self._failure_log.record(call.home.time(), logging.ERROR, call.method, what, error)
        self.send_quietly(peer, Failure(call_id, failures.describe(error, declared=self.errors)))

    def reads_exact(self, peer: str, now: float) -> bool | None:
        """Whether it reads values in the exact form. None if that is not known."""
        reads, until = self._reads_exact.get(peer, (False, now))
        return reads if now < until else None

    def learn(self, peer: str, reads_exact: bool, now: float) -> None:
        if len(self._reads_exact) >= _MAX_KNOWN:
            self._reads_exact.clear()
        self._reads_exact[peer] = (reads_exact, now + _TRUSTED_SECONDS)

    def forget(self, peer: str) -> None:
        self._reads_exact.pop(peer, None)
