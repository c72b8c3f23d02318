"""Durable actors with one safeguard taken out, to show that the campaign can fail."""

from unittest import mock

from unknot.actors.border import receipts
from unknot.actors.durable.transactions import ActorTransactions
from unknot.storage.simulated import SimulatedStore

_rollback, _commit = ActorTransactions.rollback, ActorTransactions.commit
_is_repeat = receipts.is_repeat


def _keep_the_failed_turns_state(self, call, error):
    if call in self._joined:
        self._committed._copy = self._joined[call].state
    _rollback(self, call, error)


async def _reply_and_then_commit(self, call, result):
    call.answer(result)
    await _commit(self, call, result)


def _know_only_once(call, *args):
    return call.call_key.kind != "call" and _is_repeat(call, *args)


MUTATIONS = {
    "rollback": lambda: mock.patch.object(
        ActorTransactions, "rollback", _keep_the_failed_turns_state
    ),
    "receipts": lambda: mock.patch.object(receipts, "is_repeat", _know_only_once),
    "lease-epoch": lambda: mock.patch.object(SimulatedStore, "_check_epoch"),
    "commit-first": lambda: mock.patch.object(ActorTransactions, "commit", _reply_and_then_commit),
}
