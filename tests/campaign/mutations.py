"""The runtime with one safeguard taken out, to show that the campaign can fail."""

from unittest import mock

from unknot.actors.waits.edges import Edges
from unknot.policies.recovery import pins
from unknot.policies.recovery.resend import Resender
from unknot.transport.recovery import FIXED
from unknot.transport.reliable.session import Session


def _never_resending(init):
    def without_resend(self, env, peers, resend, give_up):
        init(self, env, peers, lambda: None, give_up)

    return without_resend


MUTATIONS = {
    "pins": lambda: mock.patch.object(pins.PinTable, "_rivals", return_value=[]),
    "epochs": lambda: mock.patch.object(Edges, "_epoch", return_value=FIXED),
    "still-queued": lambda: mock.patch.object(pins, "is_unstarted", lambda node: node is not None),
    "recovery-resends": lambda: mock.patch.object(
        Resender, "__init__", _never_resending(Resender.__init__)
    ),
    "link-resends": lambda: mock.patch.object(Session, "_arm_resend"),
}
