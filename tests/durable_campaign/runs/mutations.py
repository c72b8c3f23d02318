"""Runs with one of their rules taken out, to show that the campaign can fail."""

from unittest import mock

from unknot import RunCancelled
from unknot.actors.api import runs
from unknot.actors.durable.runs.player import Player, Scope
from unknot.actors.durable.runs.run import OpenRun
from unknot.actors.durable.runs.states import PLAYING

_child, _stop = Scope.child, OpenRun.stop


async def _find_no_record(self, scope):
    return None


def _match_by_order(self, name, kind="step"):
    scope = _child(self, "" if kind == "step" else name, kind)
    scope.name = name
    return scope


def _cancel_at_a_deploy(self):
    if self.state is PLAYING:
        self.end_outright("cancelled", RunCancelled("its process is leaving"))
    _stop(self)


MUTATIONS = {
    "replay": lambda: mock.patch.object(Player, "_replayed", _find_no_record),
    "step-names": lambda: mock.patch.object(Scope, "child", _match_by_order),
    "pause": lambda: mock.patch.object(runs, "digest_arguments", return_value=b"any"),
    "suspend": lambda: mock.patch.object(OpenRun, "stop", _cancel_at_a_deploy),
}
