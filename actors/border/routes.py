"""Which node to send a call to. It owns what this node has been told of spread domains' shares.

A call is stamped with its partition's epoch, and a node takes only calls of its present epoch. So
when a node tells of a later epoch, the calls that it has not answered never ran, and never will.
Until it has, new calls follow the open ones to it, so that none overtakes another.
"""

from collections.abc import Iterable
from typing import Final

from unknot.core.address import parse
from unknot.core.shares import Shares, partition_of

_MAX_DOMAINS: Final = 4096

Route = tuple[str, int]
"""A node and an epoch. A domain's own name and 0 stand for an ordinary or an unknown domain."""


class Routes:
    def __init__(self) -> None:
        self.known: dict[str, Shares] = {}
        self._kept: dict[str, dict[int, Route]] = {}
        """By domain and partition, the earlier routes on which calls are still open."""
        self._uncalled: set[str] = set()

    def to(self, address: str) -> Route:
        domain = parse(address).domain
        if (shares := self.known.get(domain)) is None:
            return domain, 0
        partition = partition_of(address)
        kept = self._kept[domain].get(partition)
        return kept or (shares.owner(partition), shares.epochs[partition])

    def learn(self, domain: str, shares: Shares) -> None:
        """Versions of two stores cannot be compared, but those have no node in common."""
        old = self.known.get(domain)
        if old and shares.version <= old.version and {*old.nodes()} & {*shares.nodes()}:
            return
        called = set(old.nodes() if old else ()) - self._uncalled
        self.forget(domain)
        if shares.members:
            self._uncalled |= set(shares.nodes()) - called
            if len(self.known) >= _MAX_DOMAINS:
                self.forget(next(iter(self.known)))
            self.known[domain], self._kept[domain] = shares, {}

    def is_first_call_to(self, node: str) -> bool:
        """A node tells only its callers when it leaves, so this one may have gone unnoticed."""
        if is_first := node in self._uncalled:
            self._uncalled.remove(node)
        return is_first

    def keep(self, domain: str, in_use: Iterable[tuple[str, Route]]) -> None:
        """These addresses have calls open on these routes."""
        if domain in self.known:
            self._kept[domain] = {partition_of(at): route for at, route in in_use if route[1]}

    def forget(self, domain: str) -> None:
        if (shares := self.known.pop(domain, None)) is not None:
            self._uncalled.difference_update(shares.nodes())
        self._kept.pop(domain, None)
