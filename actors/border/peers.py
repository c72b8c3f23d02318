"""The way from a domain to its peers. It owns the port, which is new for each incarnation."""

from contextlib import suppress

from unknot.actors.border import failures
from unknot.transport.errors import UnknotError
from unknot.transport.port import Port
from unknot.transport.workload import Failure, Workload


class Peers:
    port: Port

    def send_quietly(self, peer: str, message: Workload) -> None:
        """For what follows a request. If the peer has gone, it has no use for the message."""
        with suppress(UnknotError):
            self.port.send_work(peer, message)

    def send_failure(self, peer: str, call_id: str, error: BaseException) -> None:
        self.send_quietly(peer, Failure(call_id, failures.describe(error)))
