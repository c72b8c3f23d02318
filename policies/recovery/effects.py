"""What a detector may read from its domain, and what it may ask the domain to do."""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from unknot.core.events import Event
from unknot.core.recovery import Control, Node, NodeId, Verdict, Window


class WaitView(Protocol):
    """One domain's own waits, as they are now."""

    def node(self, key: str, window: Window | None = None) -> Node | None:
        """None if the key is unknown or what it names has ended."""

    def reread(self, quoted: Node) -> Node | None:
        """The node as it is now. A turn's edges that were not quoted may be left out."""

    def is_blocked(self, key: str) -> bool:
        """False if a holder of this actor's slots waits for nothing that is known."""

    def progress(self, key: str) -> int | None:
        """For a watched key, a count that moves when its blockers change; None once it is free."""

    def completed(self, address: str) -> int:
        """How many turns this actor has finished; 0 if it is not in this domain."""

    def outbound(self) -> Iterable[NodeId]:
        """What this domain's turns wait for in other domains."""


class Send(Struct, frozen=True):
    """Send a control message to `peer`."""

    peer: str
    message: Control


class Withdraw(Struct, frozen=True):
    """Fail the victim, which waits in this domain and has not started."""

    verdict: Verdict


class LetIn(Struct, frozen=True):
    """Run the call that this domain holds for its successor, since the move waits for it."""

    key: str


class GiveWay(Struct, frozen=True):
    """Hand the error to the victim's caller, which is in this domain."""

    verdict: Verdict


class Looked(Struct, frozen=True):
    """Report the next arrival at this key again; and, if still `watched`, when it becomes free."""

    key: str
    watched: bool


class Contended(Struct, frozen=True):
    """This actor was in a knot. Serve its oldest chains first until its queue empties."""

    key: str


class AskTurn(Struct, frozen=True):
    """Queue for a turn of the domain actor. While it is held, the domain's mailbox stands still."""


class EndTurn(Struct, frozen=True):
    """Give up the domain actor's turn, so that its mailbox moves again."""


Effect = Send | Withdraw | LetIn | GiveWay | Looked | Contended | AskTurn | EndTurn | Event
