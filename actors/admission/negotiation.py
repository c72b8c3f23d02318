"""The course of a delegation whose proposer may take a counter-proposal."""

from collections.abc import Callable

from msgspec.structs import replace

from unknot.actors.admission.attempts import Course
from unknot.actors.refs import Ref
from unknot.core.errors import SLALoadAssumptionUncertifiable, UnknotError
from unknot.core.terms import Counter, RelaxedDeadline, Terms

Accept = Callable[[Counter], bool]


class Negotiation:
    """A course that may take counters. Each of the first refusal's is tried at most once."""

    def __init__(self, course: Course, terms: Terms, accept: Accept) -> None:
        self._course, self._terms, self._accept = course, terms, accept
        self._counters: list[Counter] | None = None

    def begin(self) -> tuple[Ref, Terms | None]:
        return self._course.begin()

    def answered(self) -> None:
        self._course.answered()

    def end(self, error: BaseException | None) -> None:
        self._course.end(error)

    def go_on(self, error: UnknotError) -> None:
        try:
            self._course.go_on(error)
        except SLALoadAssumptionUncertifiable as refusal:
            if self._counters is None:
                self._counters = list(refusal.counters)
            while self._counters:
                if self._accept(counter := self._counters.pop(0)):
                    self.take(counter, self._terms)
                    return
            raise

    def take(self, counter: Counter, terms: Terms) -> None:
        sla = terms.sla
        if isinstance(counter, RelaxedDeadline):
            sla = replace(sla, deadline=counter.deadline, latency_p99=counter.latency_p99)
        self._course.take(counter, replace(terms, sla=sla, taken=counter))
