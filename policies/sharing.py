"""How a spread domain's nodes come to equal shares, moving no more partitions than they must.

A node gives away its own surplus. Whichever node writes the next version deals out all that is
free, one partition at a time, to the ready node that has least.
"""

from collections import Counter
from collections.abc import Collection

from unknot.core.shares import PARTITIONS, Member, Shares


def next_shares(
    shares: Shares, writer: Member, lapsed: Collection[str], given: Collection[int]
) -> Shares:
    """The version in which `writer` is as it says, has `given` these up, and `lapsed` have gone."""
    version = shares.version + 1
    members = {each.node: each for each in shares.members if each.node not in lapsed}
    members[writer.node] = writer
    owners = [shares.owner(each) if shares.members else "" for each in range(PARTITIONS)]
    epochs = list(shares.epochs or [version] * PARTITIONS)
    for partition in given:
        owners[partition] = ""
    counts = Counter(owners)
    takers = [each.node for each in members.values() if each.state == "ready"] or [writer.node]
    for partition, owner in enumerate(owners):
        if owner not in members:
            taker = owners[partition] = min(takers, key=counts.__getitem__)
            counts[taker] += 1
            epochs[partition] = version
    return Shares.of(version, list(members.values()), owners, epochs)


def surplus(shares: Shares, node: str) -> int:
    """How many of its partitions the node should give away. The oldest nodes keep any odd ones."""
    counts = Counter(map(shares.owner, range(PARTITIONS)))
    states = {each.node: each.state for each in shares.members}
    ready = [each for each in states if states[each] == "ready"]
    if not ready or states[node] == "joining":
        return 0
    if states[node] == "leaving":
        return counts[node]
    held_back = sum(counts[each] for each in states if states[each] == "joining")
    least, extra = divmod(PARTITIONS - held_back, len(ready))
    return max(0, counts[node] - least - (ready.index(node) < extra))
