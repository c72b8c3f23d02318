"""Joins what several processes say of scheduled calls and quotas."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from unknot.actors.api.activity import StoreInfo
from unknot.core.quotas import QuotaInfo
from unknot.dashboard.situation import Situation


def agreed(counts: Sequence[int | None]) -> int | None:
    """The last of several nodes' counts. A 0 is unknown unless all agree, as each reads alone."""
    return counts[-1] or (0 if set(counts) == {0} else None)


def stores(situation: Situation) -> list[StoreInfo]:
    """Each domain's store. A node counts the whole domain's calls, but tallies only its own."""
    by_domain: dict[str, list[StoreInfo]] = defaultdict(list)
    for sample, _ in situation.stalest_first():
        silent = {each.domain: StoreInfo(each.domain, 0, 0, None) for each in sample.nodes}
        for domain, info in (silent | {each.domain: each for each in sample.stores}).items():
            by_domain[domain].append(info)
    joined = (
        replace(
            parts[-1],
            pending=agreed([each.pending for each in parts]),
            delivered=sum(each.delivered for each in parts),
            cancelled=sum(each.cancelled for each in parts),
            failed=sum(each.failed for each in parts),
        )
        for _, parts in sorted(by_domain.items())
    )
    return [each for each in joined if each != StoreInfo(each.domain, 0, 0, None)]


def quotas(situation: Situation) -> list[QuotaInfo]:
    """Each quota once, though one that has just moved may be in two nodes' samples."""
    found = {it.address: it for sample, _ in situation.stalest_first() for it in sample.quotas}
    return [found[address] for address in sorted(found)]
