"""Properties of the dealing of partitions, over random joins, leaves and losses."""

import random
from collections import Counter

import pytest

from unknot.core.shares import PARTITIONS, Member, Shares
from unknot.policies.sharing import next_shares, surplus


def owners(shares):
    return [shares.owner(each) for each in range(PARTITIONS)]


def settle(shares, rng):
    """The nodes give their surplus away in any order and in any portions. Counts the moves."""
    moves = 0
    while givers := [(m, count) for m in shares.members if (count := surplus(shares, m.node))]:
        member, count = rng.choice(givers)
        given = rng.sample(shares.share_of(member.node), rng.choice((count, (count + 1) // 2)))
        after = next_shares(shares, member, (), given)
        changed = [at for at in range(PARTITIONS) if after.epochs[at] != shares.epochs[at]]
        assert changed == sorted(given)
        shares, moves = after, moves + len(given)
        assert moves <= 2 * PARTITIONS
    return shares, moves


@pytest.mark.parametrize("seed", range(6))
def test_shares_become_equal_and_little_more_moves_than_must(seed):
    rng = random.Random(seed)
    shares = Shares(1)
    for number in range(rng.choice((1, 3, 8, 31))):
        shares = next_shares(shares, Member(f"first{number}", "ready", 3), (), ())
    shares, _ = settle(shares, rng)
    for number in range(8):
        before, members = owners(shares), shares.members
        event = rng.choice(("join", "join", "leave", "loss")) if len(members) > 1 else "join"
        if event == "join":
            shares = next_shares(shares, Member(f"node{number}", "joining", 3), (), ())
            assert settle(shares, rng)[1] == 0
            shares, moves = settle(
                next_shares(shares, Member(f"node{number}", "ready", 3), (), ()), rng
            )
            assert moves <= 1.5 * (PARTITIONS // len(shares.members))
        else:
            gone, stays = rng.sample(members, 2)
            moves = 0
            if event == "leave":
                shares = next_shares(shares, Member(gone.node, "leaving", 3), (), ())
                shares, moves = settle(shares, rng)
                assert not shares.share_of(gone.node)
            moves += len(shares.share_of(gone.node))
            shares, later = settle(next_shares(shares, stays, [gone.node], ()), rng)
            assert moves + later <= 1.5 * before.count(gone.node)
        counts = Counter(owners(shares))
        assert counts.keys() == set(shares.nodes())
        assert max(counts.values()) - min(counts.values()) <= 1
