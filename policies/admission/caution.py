"""Feedback from misses: plan more cautiously while they exceed the error budget."""

import math

from unknot.transport.admission import SLA

_AIM = 0.9
"""The share of the budget that may be spent. With a heavy tail, what is held back costs dearly."""
_STEP = 0.2
_LEAST, _MOST = -3.0, 3.0
_FIRST_TAIL_IN_BUDGETS = 2.0
_WIDEST_TAIL = 0.1
_P99_BUDGET = 0.01
_STRICTEST_CLASS = -30


def planned_time(sla: SLA) -> float:
    return sla.deadline if sla.latency_p99 is None else min(sla.deadline, sla.latency_p99)


def planned_budget(sla: SLA) -> float:
    return sla.error_budget if sla.latency_p99 is None else min(sla.error_budget, _P99_BUDGET)


class Caution:
    """Its level counts the misses beyond the aim. Budget that was saved pays for riskier tasks."""

    def __init__(self, budget: float) -> None:
        self.open_tasks = 0
        self.margin = 1.0
        """What the capacity is divided by."""
        self.quantile = _quantile(budget, 0.0)
        """The share of runs that a task's own service time is planned to cover."""
        self._level = 0.0

    def note(self, budget: float, *, missed: bool) -> None:
        level = self._level = min(
            max(self._level + _STEP * (missed - _AIM * budget), _LEAST), _MOST
        )
        self.margin = 1 + max(level, 0.0)
        self.quantile = _quantile(budget, level)


def _quantile(budget: float, level: float) -> float:
    return 1 - min(_FIRST_TAIL_IN_BUDGETS * budget * math.exp(-level), max(_WIDEST_TAIL, budget))


class Cautions:
    """One for each power of two of budget, so that a lax SLA does not loosen a strict one."""

    def __init__(self) -> None:
        self._by_class: dict[int, Caution] = {}

    def of(self, sla: SLA) -> Caution:
        budget = planned_budget(sla)
        key = max(math.frexp(budget)[1], _STRICTEST_CLASS)
        return self._by_class.get(key) or self._by_class.setdefault(key, Caution(budget))

    def margin_of_accepted(self) -> float:
        margin = 1.0
        for caution in self._by_class.values():
            if caution.open_tasks and caution.margin > margin:
                margin = caution.margin
        return margin
