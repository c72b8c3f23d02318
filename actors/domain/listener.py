"""What a domain does with each thing that its port hears. It owns no state.

Requests and in-band aborts go to the domain's mailbox. Replies, cancels, spends and recovery
messages never wait there.
"""

from collections.abc import Callable
from functools import partial

from unknot.actors.admission.actor import AdmissionActor
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.intake import Intake
from unknot.actors.border.mailbox import DomainMailbox, Recovering
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.refs import DomainRefs
from unknot.actors.domain.watcher import Watcher
from unknot.actors.kernel.wait import Home
from unknot.actors.outside.wiring import Outside
from unknot.core.recovery import Abort, Control
from unknot.core.shares import Shares
from unknot.transport.workload import (
    Cancel,
    Credit,
    Failure,
    InBand,
    Item,
    Joining,
    Reply,
    Request,
    Spend,
    Spent,
    Workload,
)


class Listener:
    def __init__(
        self,
        home: Home,
        mailbox: DomainMailbox,
        intake: Intake,
        outbound: Outbound,
        budgets: Budgets,
        admission: AdmissionActor,
        outside: Outside,
        watcher: Watcher,
        refs: DomainRefs,
        on_displaced: Callable[[str], None],
    ) -> None:
        self._home = home
        self._mailbox = mailbox
        self._intake = intake
        self._inbound = intake.inbound
        self._outbound = outbound
        self._budgets = budgets
        self._admission = admission
        self._outside = outside
        self._watcher = watcher
        self._refs = refs
        self._on_displaced = on_displaced

    def on_workload(self, sender: str, message: Workload) -> None:
        if self._home.halted:
            return
        # The two common cases come first, and by `type`, since a failed `isinstance` is slow.
        if type(message) is Request:
            self._mailbox.put(sender, message)
        elif type(message) is Reply:
            self._outbound.take_reply(sender, message, self._refs)
        elif isinstance(message, Cancel):
            self._mailbox.withdraw(sender, message.id)
            self._inbound.cancel(sender, message.id, is_cut_off=message.is_cut_off)
        elif isinstance(message, Credit):
            self._inbound.credit(sender, message.id, message.taken)
        elif isinstance(message, InBand):
            if isinstance(message.message, Abort):
                abort = partial(self._watcher.receive, sender, message.message)
                self._mailbox.put(sender, Recovering(message.message.id, abort))
            else:
                self.on_recovery(sender, message.message)
        elif isinstance(message, Failure | Item):
            if self._outbound.receive(sender, message, self._refs):
                self._watcher.gave_way((sender, message.id))
        elif isinstance(message, Spend | Spent):
            self._budgets.receive(sender, message)
        elif isinstance(message, Joining):
            self._outside.receive(sender, message)
        elif isinstance(message, Shares):
            self._outbound.take_shares(sender, message)
            self._intake.on_told(sender, message.version)

    def on_asked(self, sender: str, version: int) -> None:
        if not self._home.halted:
            self._intake.on_asked(sender, version)

    def on_recovery(self, sender: str, message: Control) -> None:
        if not self._home.halted:
            self._watcher.receive(sender, message)

    def on_repeat(self, sender: str) -> None:
        self._home.events.count("repeats_dropped")

    def on_refused(self, sender: str, reason: str) -> None:
        self._home.events.report_refused(sender, reason)

    def on_displaced(self, reason: str) -> None:
        self._on_displaced(reason)

    def on_peer_lost(self, peer: str, reason: str, *, reached: bool) -> None:
        self._part_from(peer, reason, reached=reached, is_replaced=False)

    def on_peer_replaced(self, peer: str, reason: str, *, reached: bool) -> None:
        self._part_from(peer, reason, reached=reached, is_replaced=True)

    def _part_from(self, peer: str, reason: str, *, reached: bool, is_replaced: bool) -> None:
        self._mailbox.peer_lost(peer)
        self._inbound.peer_lost(peer)
        self._admission.peer_lost(peer)
        self._budgets.peer_lost(peer, reason)
        self._outbound.peer_lost(peer, reason, reached=reached, is_replaced=is_replaced)
        self._outside.peer_lost(peer)

    def is_engaged(self, peer: str) -> bool:
        return (
            self._inbound.has_calls_from(peer)
            or self._outbound.has_calls_to(peer)
            or self._budgets.awaits(peer)
            or self._outside.is_engaged(peer)
            or self._admission.has_contract_with(peer)
        )
