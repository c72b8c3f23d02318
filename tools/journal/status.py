"""What an operator is told of one moment, by the page and by `unknot ps`. Ages are in seconds.

It lives outside `unknot.dashboard` so that the commands that ask a server need no extra.
"""

import re
from typing import Literal

from msgspec import Struct

from unknot.actors.api.activity import NodeInfo, StoreInfo
from unknot.actors.api.snapshot import WaitInfo
from unknot.core.quotas import QuotaInfo

VERSION = 1
TOKEN_VARIABLE = "UNKNOT_OPERATOR_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,512}")

Tone = Literal["calm", "good", "warning", "alarm"]
Part = Literal["knot", "bystander"]


class Verdict(Struct, frozen=True):
    """One thing that is wrong, or that all is well, as a headline and a sentence."""

    tone: Tone
    headline: str
    sentence: str


class Knot(Struct, frozen=True):
    """A deadlock that stands. `calls` are those between its actors, for `unknot abort`."""

    cycle: tuple[str, ...]
    age: float
    calls: list[WaitInfo]
    calls_omitted: int = 0


class Turn(Struct, frozen=True):
    """A `TurnInfo`, with its age."""

    call_id: str
    address: str
    method: str
    age: float
    queued: int
    behind: tuple[str, ...]
    waits_for: tuple[str, ...]
    awaits_at: str
    stack: tuple[str, ...]
    is_bystander: bool = False
    """Whether it only waits behind a knot."""
    cancelled: bool = False


class Row(Struct, frozen=True, omit_defaults=True):
    """An actor, which has `slots`, or a hosted kind, which has the three fields after it."""

    address: str
    turns_per_second: float
    running: int
    queued: int
    oldest_turn: float | None
    slots: int | None = None
    active: int | None = None
    pending: int | None = None
    dead: int | None = None
    part: Part | None = None
    """Whether the actor is in a knot, or waits behind one."""


class Status(Struct, frozen=True, kw_only=True):
    """The answer to `GET /status`."""

    version: int = VERSION
    unix_time: float
    mode: str
    verdicts: list[Verdict]
    """The worst comes first. There is always one."""
    caveats: list[str]
    knots: list[Knot]
    stuck: list[Turn]
    slow: list[Turn]
    """The oldest of the turns that are not stuck."""
    actors: list[Row]
    actors_in_all: int
    blocked_at: tuple[str, ...] = ()
    """The stack of the event loop's thread, while it is blocked."""
    nodes: list[NodeInfo] = []
    stores: list[StoreInfo] = []
    quotas: list[QuotaInfo] = []
    quotas_omitted: int = 0


class Aborted(Struct, frozen=True, omit_defaults=True):
    """The answer to `POST /abort`."""

    aborted: bool
    elsewhere: str = ""
    """For a call that is not open here, a sentence on which other node may have it."""
    is_remote: bool = False
    """Whether its callee is in another process, where its turn may run on unseen."""
    unended: list[Turn] = []
    """Its turn, if that still runs."""


class Drained(Struct, frozen=True, omit_defaults=True):
    """The answer to `POST /drain`."""

    drained: bool
    other_nodes: list[str] = []
    """The nodes of its spread domains that were not drained."""
    unended: list[Turn] = []
    """The first of the turns that still run."""
    unended_omitted: int = 0


def check_token(name: str, token: object) -> None:
    """Raise unless `token` is fit to be an operator's token. The error does not quote it."""
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        raise ValueError(
            f"{name} must be 16 to 512 printable ASCII characters with no space: "
            "make one with `python -c 'import secrets; print(secrets.token_hex())'`"
        )
