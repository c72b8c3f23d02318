"""The runtime with one safeguard of a takeover taken out, to show that the campaign can fail."""

from functools import partial
from unittest import mock

from unknot.actors.border.intake import Door, Intake
from unknot.actors.border.outbound import Outbound
from unknot.transport.nats.claims import NameClaim
from unknot.transport.reliable.link import ReliableLink


def _resending_what_may_have_run(self, peer, reason, *, reached, is_replaced):
    _PEER_LOST(self, peer, reason, reached=reached and not is_replaced, is_replaced=is_replaced)


def _earlier_wins(claim, rival):
    return (claim.pending, claim.started) < (rival.pending, rival.started)


def _never_holding(self, reply):
    (self.inbound.let_in if self._placement.is_in_setup else partial(_ADMIT, self))(reply)


_ADMIT, _PEER_LOST = Intake.admit, Outbound.peer_lost
MUTATIONS = {
    "last-packet": lambda: mock.patch.object(ReliableLink, "leave"),
    "needed-calls": lambda: mock.patch.object(Door, "let_in"),
    "holding-in-setup": lambda: mock.patch.object(Intake, "admit", _never_holding),
    "doubt": lambda: mock.patch.object(Outbound, "peer_lost", _resending_what_may_have_run),
    "outranking": lambda: mock.patch.object(NameClaim, "beats", _earlier_wins),
}
