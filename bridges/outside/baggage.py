"""What unknot puts in the W3C `baggage` header, and how it reads that back.

    baggage: unknot.tokens=NEWEST.OLDER,unknot.timeout=2.5,unknot.hops=7

The tokens share one member, since a service that passes baggage on may reorder its members. What
is read comes from outside, so anything malformed or over a limit is skipped and never an error.
"""

import math
import re
from collections.abc import Iterable
from typing import Final
from urllib.parse import unquote

from msgspec import Struct

from unknot.core.recovery import MAX_SECONDS
from unknot.transport.outside import MAX_TOKENS, TOKEN_PATTERN

HEADER: Final = "baggage"
MAX_HEADER_CHARACTERS: Final = 65_536
"""Eight times what the standard asks a service to pass on."""

_TOKENS, _TIMEOUT, _HOPS = "unknot.tokens", "unknot.timeout", "unknot.hops"
_OURS = re.compile(r"(?:^|,)[ \t]*(unknot\.[a-z]+)[ \t]*=[ \t]*([^,; \t]*)")
_SECONDS = re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?")
_COUNT = re.compile(r"[0-9]{1,18}")


class Baggage(Struct, frozen=True):
    """What the `baggage` header carries of a chain."""

    tokens: tuple[str, ...] = ()
    """Newest first."""
    timeout: float | None = None
    hops: int | None = None
    """How many more calls the chain may make, counting the one that carries this."""

    def members(self) -> dict[str, str]:
        members = {}
        if self.tokens:
            members[_TOKENS] = ".".join(self.tokens[:MAX_TOKENS])
        if self.timeout is not None and self.timeout < MAX_SECONDS:
            # Rounded up, so that the other side does not give up before this one.
            members[_TIMEOUT] = f"{math.ceil(max(self.timeout, 0.0) * 1000) / 1000:.3f}"
        if self.hops is not None and _COUNT.fullmatch(str(self.hops)):
            members[_HOPS] = str(self.hops)
        return members

    def headers(self) -> dict[str, str]:
        value = ",".join(f"{key}={value}" for key, value in self.members().items())
        return {HEADER: value} if value else {}


def read_baggage(headers: Iterable[tuple[object, object]]) -> Baggage:
    """From the names and values of headers, or of metadata. The tightest of each hint counts."""
    tokens: dict[str, None] = {}
    timeouts, hops = [], []
    values = (_text(value) for name, value in headers if _text(name).lower() == HEADER)
    for key, encoded in _OURS.findall(",".join(values)[:MAX_HEADER_CHARACTERS]):
        value = unquote(encoded)
        if key == _TOKENS:
            tokens |= dict.fromkeys(filter(TOKEN_PATTERN.fullmatch, value.split(".")))
        elif key == _TIMEOUT and _SECONDS.fullmatch(value):
            timeouts.append(float(value))
        elif key == _HOPS and _COUNT.fullmatch(value):
            hops.append(int(value))
    return Baggage(tuple(tokens)[:MAX_TOKENS], min(timeouts, default=None), min(hops, default=None))


def _text(value: object) -> str:
    """ASGI gives headers as bytes, and metadata may hold any JSON."""
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return value if isinstance(value, str) else ""
