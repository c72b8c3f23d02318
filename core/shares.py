"""Which node of a spread domain owns each of its partitions. The store holds it, and nodes tell it.

It is stored, so fields may only be appended.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

PARTITIONS: Final = 256
MAX_NODES: Final = 128

NodeState = Literal["joining", "ready", "leaving"]
"""Only a ready node is given a share. A joining one is in its `setup`."""
_Count = Annotated[int, Meta(ge=1, le=2**62)]


@lru_cache(maxsize=4096)
def partition_of(address: str) -> int:
    """The first byte of the address's SHA-256, which Postgres can work out too."""
    return hashlib.sha256(address.encode(errors="surrogatepass")).digest()[0]


class Member(Struct, frozen=True, array_like=True):
    """One node. Once it is no longer a member, it commits and answers nothing."""

    node: Annotated[str, Meta(max_length=80)]
    state: NodeState
    lease_seconds: float


class Shares(Struct, frozen=True, array_like=True, tag=True):
    """One version of a domain's map. With no members, it says that the domain is not spread."""

    version: _Count
    members: Annotated[tuple[Member, ...], Meta(max_length=MAX_NODES)] = ()
    owners: bytes = b""
    """For each partition, an index into `members`."""
    epochs: Annotated[tuple[_Count, ...], Meta(max_length=PARTITIONS)] = ()
    """For each partition, the version at which it came to its owner."""

    def __post_init__(self) -> None:
        size = PARTITIONS if self.members else 0
        fits = len(self.owners) == len(self.epochs) == size
        if not fits or max(self.owners, default=-1) >= len(self.members):
            raise ValueError("the partitions do not fit the members")

    @classmethod
    def of(
        cls, version: int, members: Sequence[Member], owners: Sequence[str], epochs: Sequence[int]
    ) -> "Shares":
        index = {member.node: at for at, member in enumerate(members)}
        return cls(version, tuple(members), bytes(map(index.__getitem__, owners)), tuple(epochs))

    def nodes(self) -> list[str]:
        return [member.node for member in self.members]

    def owner(self, partition: int) -> str:
        return self.members[self.owners[partition]].node

    def share_of(self, node: str) -> list[int]:
        return [each for each in range(len(self.owners)) if self.owner(each) == node]
