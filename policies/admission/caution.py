"""Owns the feedback from misses: plan more cautiously while they exceed the error budget."""

import math

from unknot.core.terms import SLA

AIM = 0.9
"""The share of the budget that may be spent. With a heavy tail, what is held back costs dearly."""

_STEP = 0.2
_LEAST, _MOST = -3.0, 3.0
_FIRST_TAIL_IN_BUDGETS = 2.0
_WIDEST_TAIL = 0.1
_P99_BUDGET = 0.01
_STRICTEST_CLASS = -30
_CLEAN_RUN_IN_BUDGETS = 6
_RISKS_AVERAGED = 4096
_RISK_ERRORS = 0.3
_LUCK_IN_DEVIATIONS = 3.0
_LUCK_IN_EXPECTED = 0.25
_LUCK_OVER_TASKS = 16_384


def planned_time(sla: SLA) -> float:
    """The seconds that a task is planned to end in: its deadline, or its p99 bound if earlier."""
    return sla.deadline if sla.latency_p99 is None else min(sla.deadline, sla.latency_p99)


def planned_budget(sla: SLA) -> float:
    """The share of tasks that may outlast `planned_time`."""
    return sla.error_budget if sla.latency_p99 is None else min(sla.error_budget, _P99_BUDGET)


class Caution:
    """The safety margin for the tasks that share an error budget.

    Its level counts the misses beyond the aim. Budget that was saved pays for riskier tasks.

    Some tasks outlast their deadline with no wait at all. If history says that the budget covers
    those, a run of them is bad luck that will even out, and refusing others would buy nothing.
    """

    def __init__(self, budget: float) -> None:
        self.open_tasks = 0
        self.margin = 1.0
        """What the capacity is divided by."""
        self.quantile = 0.0
        """The share of runs that a task's own service time is planned to cover."""
        self._budget = budget
        self._level = 0.0
        self._clean_run = 0
        self._offers = 0
        self._mean_risk = 0.0
        self._update()

    def note_offer(self, risk: float) -> None:
        """`risk` is the share of past runs that took longer than this task has."""
        if risk <= max(_WIDEST_TAIL, self._budget):  # a riskier one is never certified
            self._offers += 1
            self._mean_risk += (risk - self._mean_risk) / min(self._offers, _RISKS_AVERAGED)

    def note(self, budget: float, *, missed: bool) -> None:
        self._budget = budget
        self._level += _STEP * (missed - AIM * budget)
        self._clean_run = 0 if missed else self._clean_run + 1
        if self._clean_run * budget > _CLEAN_RUN_IN_BUDGETS:
            self._level = min(self._level, 0.0)
        self._update()

    def forgive(self, misses: int) -> None:
        """The misses of a slow spell that is over say nothing of the tasks to come."""
        self._level = min(self._level, max(0.0, self._level - _STEP * misses))
        self._update()

    def _update(self) -> None:
        budget, luck = self._budget, _STEP * self._bad_luck()
        self._level = min(max(self._level, _LEAST), _MOST + luck)
        level = self._level - luck
        self.margin = 1 + max(level, 0.0)
        tail = _FIRST_TAIL_IN_BUDGETS * budget * math.exp(-level)
        self.quantile = 1 - min(tail, max(_WIDEST_TAIL, budget))

    def _bad_luck(self) -> float:
        """How many misses beyond the aim chance can explain. 0 if the risk is over budget."""
        error = math.sqrt(self._budget / max(1, min(self._offers, _RISKS_AVERAGED)))
        if self._mean_risk > self._budget + _RISK_ERRORS * error:
            return 0.0
        expected = self._mean_risk * min(self._offers, _LUCK_OVER_TASKS)
        return min(_LUCK_IN_DEVIATIONS * math.sqrt(expected), _LUCK_IN_EXPECTED * expected)


class Cautions:
    """A `Caution` for each power of two of budget, so that a lax SLA loosens no strict one."""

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

    def forgive(self, misses: int) -> None:
        for caution in self._by_class.values():
            caution.forgive(misses)
