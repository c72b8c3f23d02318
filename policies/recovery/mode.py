"""The interface of a recovery mode, and the two modes that never abort."""

from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec import Struct

from unknot.core.recovery import Claim, Control, Declined, NodeId, Verdict
from unknot.policies.recovery.cases import Case, CaseTable, Phase
from unknot.policies.recovery.effects import EndTurn
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.obstruction import Obstructions
from unknot.policies.recovery.probe import Prober
from unknot.policies.recovery.trigger import Trigger
from unknot.policies.recovery.victim import choose_victim


class Parts(Struct, frozen=True):
    """The parts of the detector that a mode works with."""

    env: Environment
    cases: CaseTable
    trigger: Trigger
    prober: Prober
    obstructions: Obstructions


class Mode(ABC):
    """What a domain does about the knots that it finds, and about other domains' recoveries."""

    detects: ClassVar[bool] = True
    in_band: ClassVar[bool] = False
    """Whether recovery messages travel on the work lane."""

    def __init__(self, parts: Parts) -> None:
        self.env = parts.env
        self.cases = parts.cases
        self.trigger = parts.trigger

    @abstractmethod
    def recover(self, case: Case) -> None:
        """A probe has found this knot, and no attempt on it is running."""

    @abstractmethod
    def receive(self, sender: str, message: Control) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Abandon every recovery."""

    def pin_count(self) -> int:
        return 0

    def has_pinned(self, key: str) -> bool:
        return False

    def gave_way(self, victim: NodeId) -> None:  # noqa: B027
        """The caller of this victim, which is in this domain, has its error."""

    def take_turn(self) -> None:
        """The turn that `AskTurn` asked for has come."""
        self.env.effects.append(EndTurn())

    def holding_for(self) -> str | None:
        """The domain whose acknowledgement this domain's actor holds its turn for."""
        return None

    def decide(self, case: Case) -> Verdict | None:
        """Who gives way, or None if nobody can or should yet."""
        if not case.knot.certain and not self.cases.is_past_grace(case):
            return None
        choice = choose_victim(case.knot)
        if choice is None:
            if case.confirmed:
                self.cases.escalate(case, "every call in the knot has started: abort one by hand")
            return None
        if choice.futile:
            self.cases.escalate(case, "its members call again after each DeadlockError")
            if self.env.now - case.opened < self.env.settings.scan_interval:
                return None
        return choice.verdict

    def leave_case(self, case: Case) -> None:
        """No attempt runs on it any more. It stays open only if its knot still stands."""
        case.phase, case.waiting_for = Phase.IDLE, ()
        if not self.cases.still_stands(case):
            self.close_case(case)

    def close_case(self, case: Case) -> None:
        """The knot is broken. Probe again: an overlapping cycle may need a victim of its own."""
        self.cases.close(case)
        for key in case.roots:
            self.trigger.probe_soon(key)


class Detect(Mode):
    """The mode that reports knots, and leaves them to an operator."""

    def recover(self, case: Case) -> None:
        if case.confirmed and (case.knot.certain or self.cases.is_past_grace(case)):
            self.cases.escalate(case, "recovery is in detect mode: abort one call by hand")

    def receive(self, sender: str, message: Control) -> None:
        if isinstance(message, Claim):
            self.env.send(sender, Declined(message.id, "refused"))

    def reset(self) -> None:
        """There is never anything to abandon."""


class Off(Detect):
    """The mode that starts no probe, but answers those of domains that do."""

    detects = False
