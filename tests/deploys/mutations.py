"""The runtime with one safeguard of a takeover taken out, to show that the campaign can fail."""

from functools import partial
from unittest import mock

from unknot.actors.border.intake import Intake
from unknot.actors.border.outbound import Outbound
from unknot.transport.nats.claims import NameClaim
from unknot.transport.reliable.link import ReliableLink


def _resending_what_may_have_run(peer_replaced):
    return lambda self, peer, reason, *, reached: peer_replaced(self, peer, reason, reached=False)


def _earlier_wins(claim, rival):
    return (claim.pending, claim.started) < (rival.pending, rival.started)


def _never_holding(self, reply):
    inbound = self._inbound
    (inbound.let_in if not self._moving_with else partial(_HOLD, self))(reply)


_HOLD = Intake.hold
MUTATIONS = {
    "last-packet": lambda: mock.patch.object(ReliableLink, "leave"),
    "needed-calls": lambda: mock.patch.object(Intake, "let_in"),
    "holding-in-setup": lambda: mock.patch.object(Intake, "hold", _never_holding),
    "doubt": lambda: mock.patch.object(
        Outbound, "peer_replaced", _resending_what_may_have_run(Outbound.peer_replaced)
    ),
    "outranking": lambda: mock.patch.object(NameClaim, "beats", _earlier_wins),
}
