"""The way from a domain to its peers. It owns the port, and the log of failures sent."""

import logging
from contextlib import suppress

from unknot.actors.border import failures
from unknot.actors.border.declared import DeclaredErrors
from unknot.actors.border.failure_log import FailureLog
from unknot.actors.kernel.call import Call
from unknot.core.errors import UnknotError
from unknot.transport.port import Port
from unknot.transport.workload import Failure, Workload


class Peers:
    def __init__(self, errors: DeclaredErrors) -> None:
        self.port = Port()
        self.errors = errors
        self._failure_log = FailureLog()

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
