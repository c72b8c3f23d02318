"""What the processes that want one domain's name say to each other, on its own subject.

Of two claims the better is answered with itself, and the worse gives way, so exactly one is left.
A standby's notices are claims that lose to every real one.
"""

import time
from typing import Annotated, Literal

from msgspec import Meta, Struct, msgpack

from unknot.transport.port import UNDECODABLE

Incarnation = Annotated[str, Meta(max_length=64)]
Role = Literal["claim", "standby", "follower", "withdrawn", "released"]

BEATS_TO_ANSWER = 2.5
"""How long a rival has to answer a claim. A holder repeats its claim this often."""
MAX_BESIDE = 64

_MAX_STANDBYS = 64
_BEST_RANK, _WORST_RANK = -(2**63), 2**63 - 1


class NameClaim(Struct, array_like=True, order=True):
    """The lesser wins. Clocks that disagree change which that is, but both sides still agree."""

    pending: bool
    """The sender is still asking for the name, and does not hold it."""
    rank: int
    """When the sender started, so that the earlier wins; for a takeover, see `outranking`."""
    incarnation: Incarnation
    role: Role = "claim"
    heir: Incarnation = ""
    """The standby to which a released name goes."""
    beside: Annotated[list[str], Meta(max_length=MAX_BESIDE)] = []
    """The other domains of the holder's process."""

    def is_takeover(self) -> bool:
        return self.rank < 0


class Roster:
    """The processes that wait for a name, in the order of their arrival."""

    def __init__(self, dead_after: float) -> None:
        self._dead_after = dead_after
        self._heard: dict[str, tuple[float, Role]] = {}

    def hear(self, claim: NameClaim, now: float) -> None:
        self._heard = self._live(now)
        if claim.role not in ("standby", "follower"):
            if claim.role != "claim" or not claim.pending:  # one that asks may lose, and wait on
                self._heard.pop(claim.incarnation, None)
        elif claim.incarnation in self._heard or len(self._heard) < _MAX_STANDBYS:
            self._heard[claim.incarnation] = (now, claim.role)

    def has_any(self, now: float) -> bool:
        return bool(self._live(now))

    def heir(self, now: float) -> str:
        return next((name for name, (_, role) in self._live(now).items() if role == "standby"), "")

    def _live(self, now: float) -> dict[str, tuple[float, Role]]:
        since = now - self._dead_after
        return {name: last for name, last in self._heard.items() if last[0] > since}


def notice(role: Role, incarnation: str, heir: str = "") -> bytes:
    return msgpack.encode(NameClaim(True, _WORST_RANK, incarnation, role, heir))


def outranking(rank: int = 0) -> int:
    """A rank that beats `rank` whatever the clocks say, and otherwise every earlier takeover."""
    return max(min(-time.time_ns(), rank - 1), _BEST_RANK)


def read(data: bytes) -> NameClaim | None:
    try:
        return msgpack.decode(data, type=NameClaim)
    except UNDECODABLE:
        return None
