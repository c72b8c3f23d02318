"""What the processes that use one domain's name say to each other, on its own subject.

Of two claims the better is answered with itself, and the worse gives way, so exactly one is left.
A claim only repeats the store's decision, as its lease's epoch. Without a store the earlier wins.

The nodes of a spread domain claim its name together. Each has the age of the oldest node that it
has heard of in its store, so where the nodes of two stores meet, all of one side give way.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, msgpack

from unknot.transport.port import UNDECODABLE

Name = Annotated[str, Meta(max_length=64)]

BEATS_TO_ANSWER = 2.5
"""How long a rival has to answer a claim. A holder repeats its claim this often."""
MAX_BESIDE = 64

_MAX_STANDBYS = 64
_MAX_STRANGERS = 256
_LEAST_PATIENCE = 2.0


class NameClaim(Struct, array_like=True, tag=True):
    incarnation: Name
    pending: bool
    """The sender is still asking for the name, and does not hold it."""
    epoch: int
    started: int
    """By the sender's clock. Clocks that disagree change who wins, but both sides still agree."""
    holder: Annotated[str, Meta(max_length=400)]
    beside: Annotated[list[Name], Meta(max_length=MAX_BESIDE)] = []
    """The other domains of the sender's process."""
    node: Annotated[str, Meta(max_length=80)] = ""
    """The sender, if it is a node of a spread domain."""
    is_member: bool = False
    """That node is sure that its store gives it a place."""

    def beats(self, rival: "NameClaim") -> bool:
        ours = (self.pending, -self.epoch, self.started, self.incarnation)
        return ours < (rival.pending, -rival.epoch, rival.started, rival.incarnation)


class Notice(Struct, array_like=True, tag=True):
    """A standby is waiting or has given up, or a holder has left."""

    incarnation: Name
    news: Literal["waiting", "withdrawn", "released"]


class Roster:
    """The processes that wait for a name."""

    def __init__(self, dead_after: float) -> None:
        self._dead_after = dead_after
        self._heard: dict[str, float] = {}

    def hear(self, message: NameClaim | Notice, now: float) -> None:
        heard = self._heard = self._live(now)
        heard.pop(message.incarnation, None)
        if isinstance(message, Notice) and message.news == "waiting" and len(heard) < _MAX_STANDBYS:
            heard[message.incarnation] = now

    def has_any(self, now: float) -> bool:
        return bool(self._live(now))

    def _live(self, now: float) -> dict[str, float]:
        return {name: at for name, at in self._heard.items() if at > now - self._dead_after}


class Strangers:
    """The nodes that claim a name with no place in its holder's store.

    One claim proves nothing: it may have been long on its way, or the store not yet read again.
    """

    def __init__(self, claim_gap: float) -> None:
        self._patience = max(2 * claim_gap, _LEAST_PATIENCE)
        self._heard: dict[str, tuple[float, float]] = {}
        """The first and the last claim of each, with no long silence between."""

    def persists(self, node: str, now: float) -> bool:
        """Note a claim. True once the node has kept claiming for a while."""
        since = now - self._patience
        heard = self._heard = {name: at for name, at in self._heard.items() if at[1] > since}
        first, _ = heard.get(node, (now, now))
        if node in heard or len(heard) < _MAX_STRANGERS:
            heard[node] = first, now
        return first <= since


_decode = msgpack.Decoder(NameClaim | Notice).decode


def read(data: bytes) -> NameClaim | Notice | None:
    try:
        message: NameClaim | Notice = _decode(data)
    except UNDECODABLE:
        return None
    return message
