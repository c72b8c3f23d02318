"""Working around domains that hold recoveries up.

A domain that a knot's member waits on can invent waits that make it seem part of the knot, and then
never agree to a recovery. This module owns the domains that have lately held one up. Nothing is
held against them, except that a knot which stands without them is broken without them.
"""

from collections.abc import Collection, Iterable

from unknot.core.tables import remember
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import Graph, Knot, find_knots

_MAX_DOMAINS = 1024
_MAX_TRIALS = 4


class Obstructions:
    """The domains that have lately held a recovery up."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._until: dict[str, float] = {}

    def add(self, domains: Iterable[str]) -> None:
        env = self._env
        for domain in domains:
            if domain != env.domain:
                remember(self._until, domain, env.now + env.lease, _MAX_DOMAINS)

    def knots_in(self, graph: Graph) -> list[Knot]:
        knots = find_knots(graph)
        if not knots or not self._until:
            return knots
        self._until = {name: end for name, end in self._until.items() if end > self._env.now}
        involved = {domain for knot in knots for domain in knot.domains() if domain in self._until}
        if not involved:
            return knots
        # An honest domain may be listed too, so try without each one as well as without them all.
        latest = [{domain} for domain in reversed(self._until) if domain in involved]
        choices = [involved, *latest[:_MAX_TRIALS]]
        smaller = next(filter(None, (knots_without(graph, each) for each in choices)), [])
        taken = {node_id for knot in smaller for node_id in knot.nodes}
        return smaller + [knot for knot in knots if taken.isdisjoint(knot.nodes)]


def knots_without(graph: Graph, domains: Collection[str]) -> list[Knot]:
    """The knots that remain when the waits of `domains` are left out."""
    return find_knots({name: node for name, node in graph.items() if name[0] not in domains})
