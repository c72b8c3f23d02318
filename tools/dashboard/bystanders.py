"""Tells a knot from its bystanders, who wait behind it and go on by themselves once it ends."""

from collections.abc import Iterable
from itertools import chain

import networkx as nx

from unknot.actors.api.activity import TurnInfo
from unknot.dashboard.situation import Cycle, Pair, Situation
from unknot.journal.status import Part


def parts(waits: Iterable[Pair], knots: Iterable[Cycle]) -> dict[str, Part]:
    """The knots' members, and then all who wait behind them, the nearest first."""
    members = list(dict.fromkeys(chain(*knots)))
    if not members:
        return {}
    awaited_by: nx.DiGraph[str] = nx.empty_graph(members, create_using=nx.DiGraph)
    awaited_by.add_edges_from((callee, caller) for caller, callee in waits)
    # NetworkX puts the first layer through a set, which would reorder them from run to run.
    _, *layers = nx.bfs_layers(awaited_by, members)
    found: dict[str, Part] = dict.fromkeys(members, "knot")
    found.update(dict.fromkeys(chain(*map(sorted, layers)), "bystander"))
    return found


def stuck_turns(situation: Situation) -> tuple[list[TurnInfo], list[TurnInfo]]:
    """The stuck turns that need looking into, and those that only wait behind a knot."""
    if not (turns := situation.stuck()):
        return [], []
    waits = situation.waits()
    held_up = parts(((wait.caller, wait.callee) for wait in waits), situation.knots(waits))
    own: list[TurnInfo] = []
    behind: list[TurnInfo] = []
    for turn in turns:
        # Each turn is judged by its own waits, since another of its actor's may be stuck by itself.
        callees = (each.partition(" ")[0].rpartition(".")[0] for each in turn.waits_for)
        (behind if any(callee in held_up for callee in callees) else own).append(turn)
    return own, behind
