"""Owns the signed contracts: capacity that is set aside for proposers with bounded arrivals."""

from collections.abc import Iterator
from heapq import nlargest

from msgspec.structs import replace

from unknot.core.terms import ArrivalBound, ContractLease, ReducedConcurrency
from unknot.policies.admission.caution import Cautions, planned_budget, planned_time
from unknot.policies.admission.counters import largest_bound
from unknot.policies.admission.crowding import room_for_contracts
from unknot.policies.admission.decisions import Refused
from unknot.policies.admission.ledger import USABLE_SHARE, Contract, Ledger, Outlook, Reserve, Slots

MAX_CONTRACTS = 256
MAX_CONTRACTS_EACH = 32
LEAST_TERM = 60.0


class Contracts:
    """The contracts that an executor has signed, and the capacity that they reserve."""

    def __init__(self, cautions: Cautions, ids: Iterator[int]) -> None:
        self._cautions = cautions
        self._ids = ids
        self.signed: dict[int, Contract] = {}

    def sign(
        self, new: Contract, term: float, ledger: Ledger, outlook: Outlook
    ) -> ContractLease | Refused:
        """Sign the contract for `term` seconds if it fits, or offer the largest bound that does."""
        pool, bound = new.pool, new.bound
        if not pool.count:
            reason = f"it has never run {new.method}, so knows no worst case: delegate some first"
            return Refused(reason, 0.0, 0.0, 0.0, ())
        if not self.has_room_for(new.proposer):
            return Refused("it holds as many contracts as it may: end one", 0.0, 0.0, term, ())
        spare_rate, slack = self.headroom(new, bound, ledger, outlook)
        if spare_rate >= 0 and slack >= 0:
            new.lapses_at = outlook.now + term
            self.signed[contract_id := next(self._ids)] = new
            return ContractLease(contract_id, term)
        if (laxity := self.reserve(new, bound, 0.0, outlook.drift).laxity) < 0:
            allowed = planned_time(new.sla)
            reason = (
                f"such a task can take {allowed - laxity:.3g} s, and has {allowed:.3g} s. If it "
                "has become quicker, delegate some tasks to show that"
            )
            return Refused(reason, 0.0, 0.0, 0.0, ())
        if spare_rate < 0:
            reason = "the rate does not fit beside its other contracts"
            required = term * outlook.drift * bound.rate * pool.mean
            certified = required + term * spare_rate
        else:
            reason = "a full burst would not be done in time beside what it has promised"
            required = bound.burst * pool.mean
            certified = required + slack
        smaller = largest_bound(bound, lambda it: min(self.headroom(new, it, ledger, outlook)) >= 0)
        counters = (ReducedConcurrency(smaller.burst, smaller),) if smaller else ()
        # With nothing else in the way, only new runs can change the answer.
        retry_after = term if self.signed or ledger.held(outlook) else 0.0
        return Refused(reason, required, max(0.0, certified), retry_after, counters)

    def find(self, contract_id: int | None, proposer: str, now: float) -> Contract | None:
        contract = self.signed.get(contract_id) if contract_id is not None else None
        live = contract is not None and contract.proposer == proposer and now < contract.lapses_at
        return contract if live else None

    def of(self, name: str) -> list[int]:
        """Those of a whole domain, or of one of its nodes."""
        return [key for key, each in self.signed.items() if name in (each.proposer, each.node)]

    def release(self, proposer: str, holder: int) -> None:
        for key in self.of(proposer):
            if self.signed[key].holder == holder:
                del self.signed[key]

    def release_all(self, proposer: str) -> None:
        for key in self.of(proposer):
            del self.signed[key]

    def strictest_budget(self) -> float:
        return min(planned_budget(contract.sla) for contract in self.signed.values())

    def has_room_for(self, proposer: str) -> bool:
        return len(self.signed) < MAX_CONTRACTS and len(self.of(proposer)) < MAX_CONTRACTS_EACH

    def reserves(self, now: float, drift: float) -> list[Reserve]:
        """What the live contracts may still send. Those that have lapsed are dropped here."""
        if not self.signed:
            return []
        self.signed = {key: each for key, each in self.signed.items() if now < each.lapses_at}
        return [
            self.reserve(each, each.bound, each.tokens(now), drift) for each in self.signed.values()
        ]

    def reserve(
        self, contract: Contract, bound: ArrivalBound, tokens: float, drift: float
    ) -> Reserve:
        pool, due_in = contract.pool, planned_time(contract.sla)
        own_time = drift * pool.quantile(self._cautions.of(contract.sla).quantile)
        each = pool.mean
        return Reserve(
            tokens * each, bound.rate * each, due_in - own_time, due_in, each, bound.burst * each
        )

    def headroom(
        self, new: Contract, bound: ArrivalBound, ledger: Ledger, outlook: Outlook
    ) -> tuple[float, float]:
        """With `bound` added: the slots left for rates, and the least slack in the worst case.

        Both only fall as the bound grows. The worst case has every bucket full, and every slot
        taken: by what it holds now, or else by one of this contract's tasks, half done.
        """
        bounds = [*((each, each.bound) for each in self.signed.values()), (new, bound)]
        reserves = [self.reserve(each, it, it.burst, outlook.drift) for each, it in bounds]
        held = nlargest(ledger.slots, [*outlook.slots.left, *[new.pool.mean / 2] * ledger.slots])
        worst = replace(outlook, slots=Slots(ledger.slots, held), reserves=reserves)
        slack = min(ledger.slack_of(reserve, worst) for reserve in reserves)
        if longer := [work for work in ledger.held(outlook) if work > new.pool.mean]:
            slack = min(slack, room_for_contracts(ledger.slots, longer, reserves, outlook.pace))
        # A queued task that is short of slack already is not harmed by a contract that is not due.
        before = ledger.least_slack(outlook)
        after = ledger.least_slack(replace(outlook, reserves=[*outlook.reserves, reserves[-1]]))
        if after < before:
            slack = min(slack, after)
        rates = outlook.drift * sum(reserve.rate for reserve in reserves)
        return USABLE_SHARE * ledger.slots - rates, slack
