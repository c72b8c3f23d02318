"""The runtime with one safeguard taken out, to show that the campaign can fail."""

from contextlib import contextmanager
from unittest import mock

from tests.campaign import liar
from unknot.actors.waits.edges import Edges
from unknot.core.recovery import FIXED
from unknot.policies.recovery import mode, pins, victim
from unknot.policies.recovery.evidence import AbortChecker
from unknot.policies.recovery.resend import Resender
from unknot.policies.recovery.ticketed import Ticketed
from unknot.transport.reliable.session import Session


def _never_resending(init):
    def without_resend(self, env, peers, resend, give_up):
        init(self, env, peers, lambda: None, give_up)

    return without_resend


def _believing(self, sender, abort, done):
    done(abort.verdict)


@contextmanager
def _unchecked(patch):
    """The check of an abort would mask most of what these safeguards prevent, so it goes too."""

    def believing_members(self, sender, abort, done):
        done(None if sender == liar.NAME else abort.verdict)

    with patch, mock.patch.object(AbortChecker, "check", believing_members):
        yield


def _ignoring_age(ranks):
    return lambda knot: {name: rank[:1] for name, rank in ranks(knot).items()}


@contextmanager
def _without_pins():
    """Domains that choose the same victim need no pins, so they are made to disagree."""
    with _unchecked(mock.patch.object(pins.PinTable, "_rivals", return_value=[])):  # noqa: SIM117
        with MUTATIONS["seniority"]():
            yield


@contextmanager
def _without_the_last_look():
    """A victim starts after it was chosen once in 2,000 seeds, so a started one is chosen here."""

    def choosing_a_turn(knot):
        for name, node in knot.nodes.items():
            if (node.kind, node.method) == ("turn", "perform"):
                return victim.Choice(victim.verdict_on(knot, name), futile=False)
        return victim.choose_victim(knot)

    with (
        mock.patch.object(pins, "is_unstarted", lambda node: node is not None),
        mock.patch.object(mode, "choose_victim", choosing_a_turn),
    ):
        yield


MUTATIONS = {
    "evidence": lambda: mock.patch.object(AbortChecker, "check", _believing),
    "patience": lambda: mock.patch.object(Ticketed, "patience", return_value=1e6),
    "seniority": lambda: mock.patch.object(victim, "_ranks", _ignoring_age(victim._ranks)),
    "pins": _without_pins,
    "epochs": lambda: _unchecked(mock.patch.object(Edges, "_epoch", return_value=FIXED)),
    "still-queued": _without_the_last_look,
    "recovery-resends": lambda: mock.patch.object(
        Resender, "__init__", _never_resending(Resender.__init__)
    ),
    "link-resends": lambda: mock.patch.object(Session, "_arm_resend"),
}
