"""Workload messages: calls between domains and what answers them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from unknot.core.keys import CallKey
from unknot.core.recovery import MAX_SECONDS, Control, Seconds, UnixTime
from unknot.core.shares import Shares
from unknot.core.terms import Terms
from unknot.transport.outside import Ending, Token, Tokens

Name = Annotated[str, Meta(max_length=300)]
Count = Annotated[int, Meta(ge=0)]

CallKind = Literal["ask", "tell", "stream", "stop", "admission"]

MAX_TRACE_STATE = 32 * 514
"""W3C Trace Context allows 32 members, each with a key and a value of 256 characters."""

STREAM_WINDOW = 16
"""How many items a stream's writer may be ahead of its reader."""
MAX_PASSES = 128
"""How many of the reentrant actors above it a call can enter: the nearest ones."""


class _Message(Struct, array_like=True, tag=True, gc=False):
    pass


class ChainInfo(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A chain outside its domain. Its spans count from the moment at which it was written."""

    id: int
    origin: Name
    age: Seconds
    began: UnixTime
    """When it began, by the clock of the host where it did."""
    priority: int
    timeout: Seconds | None
    max_hops: Count
    trace: Name = ""
    trace_state: Annotated[str, Meta(max_length=MAX_TRACE_STATE)] = ""
    baggage: dict[str, str] | None = None
    budget: tuple[Name, Name] | None = None
    """The domain that keeps it, and its name there."""
    tokens: Tokens = ()
    passes: Annotated[tuple[Name, ...], Meta(max_length=MAX_PASSES)] = ()
    """What the reentrant actors above the call know their call-backs by."""

    def aged(self, seconds: float) -> "ChainInfo":
        """As it would have been written `seconds` later. Its deadline stays the same."""
        timeout = None if self.timeout is None else max(0.0, self.timeout - seconds)
        return replace(self, age=min(self.age + seconds, MAX_SECONDS), timeout=timeout)


class Request(_Message):
    """A call. Each argument is encoded alone, so the callee can check it against its annotation."""

    id: Name
    kind: CallKind
    address: Name
    method: Name
    args: list[bytes]
    kwargs: dict[str, bytes]
    from_turn: bool
    """Whether the caller holds a slot or lock. If not, the call cannot be on a cycle."""
    chain: ChainInfo
    hops: Count
    trail: Annotated[tuple[str, ...], Meta(max_length=64)]
    terms: Terms | None = None
    call_key: CallKey | None = None
    epoch: int = 0
    """In a spread domain, that of the address's partition, as far as the sender knows."""


class Reply(_Message):
    """A call's result. It is empty for a tell that was taken, a stop, or the end of a stream."""

    id: str
    value: bytes


class ErrorInfo(Struct, array_like=True):
    family: Literal["unknot", "builtin", "group", "other"]
    type_name: str
    message: str
    fields: dict[str, Any] = {}
    children: tuple["ErrorInfo", ...] = ()


class Failure(_Message):
    id: str
    error: ErrorInfo


class Cancel(_Message):
    id: str
    is_cut_off: bool = False
    """The caller is going away with its process, so a run that it waited for goes on."""


class Item(_Message):
    id: str
    value: bytes


class Credit(_Message):
    """The reader has taken `taken` items of the stream in all."""

    id: str
    taken: Count


class Spend(_Message):
    """Asks the domain that keeps a budget to take an amount from it."""

    id: Name
    budget: Name
    amount: Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0, le=1e18)]


class Spent(_Message):
    """Answers a `Spend`. It was accepted if there is no refusal."""

    id: Name
    refusal: Annotated[str, Meta(max_length=1000)] | None = None
    limit: int | float | None = None
    remaining: int | float | None = None


class JoinChain(_Message):
    """Asks for the chain of the first live token, for the call-back whose key is `id`."""

    id: Name
    tokens: Tokens


class Joined(_Message):
    id: Name
    token: Token
    party: Name
    chain: ChainInfo
    hops: Count
    trail: Annotated[tuple[str, ...], Meta(max_length=64)]


class NotJoined(_Message):
    id: Name
    is_full: bool = False
    """A token was live, but its wait has too many call-backs."""


class Leave(_Message):
    """The call-back has ended."""

    id: Name


class Dismiss(_Message):
    """The wait that the call-back had joined has ended."""

    id: Name
    ending: Ending


class InBand(_Message):
    """The one way in which a recovery message may travel with the workload."""

    message: Control


Joining = JoinChain | Joined | NotJoined | Leave | Dismiss
Workload = (
    Request | Joining | Reply | Failure | Cancel | Item | Credit | Spend | Spent | InBand | Shares
)


def aged(request: Request, seconds: float) -> Request:
    """The request as it would have been made `seconds` later. Its deadline stays the same."""
    return replace(request, chain=request.chain.aged(seconds))
