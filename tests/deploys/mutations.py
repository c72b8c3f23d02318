"""The runtime with one safeguard of a takeover taken out, to show that the campaign can fail."""

from unittest import mock

from unknot.actors.border.intake import Intake
from unknot.actors.border.outbound import Outbound
from unknot.transport.nats import claims
from unknot.transport.reliable.link import ReliableLink


def _resending_what_may_have_run(peer_replaced):
    return lambda self, peer, reason, *, reached: peer_replaced(self, peer, reason, reached=False)


def _as_any_other_start(rank):
    return claims.time.time_ns()


MUTATIONS = {
    "last-packet": lambda: mock.patch.object(ReliableLink, "leave"),
    "needed-calls": lambda: mock.patch.object(Intake, "_let_in"),
    "holding-in-setup": lambda: mock.patch.object(Intake, "hold_for_setup"),
    "doubt": lambda: mock.patch.object(
        Outbound, "peer_replaced", _resending_what_may_have_run(Outbound.peer_replaced)
    ),
    "outranking": lambda: mock.patch.object(claims, "outranking", _as_any_other_start),
}
