"""What is outside the actors, so that no rollback or crash undoes it. It imports no unknot."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.durable_campaign.plans import Request, Step


@dataclass(eq=False)
class Run:
    """One run of a handler. It logs its `id`, and before an early commit `-id`."""

    id: int
    mark: int
    began: float
    lender: "Run | None" = field(default=None, repr=False)
    """For a call-back, the run that was waiting for it."""
    saved: bool = False
    """Its early commit has returned."""
    raised: str = ""
    took_stock: bool = False
    put_back: int = 0


@dataclass
class Outcome:
    """One attempt at a request. `fate` is "replied", "taken", "undone" or "unknown"."""

    request: Request = field(repr=False)
    began: float
    fate: str = "unknown"
    error: str = ""
    text: str = ""
    started: bool | None = None
    log: list[int] | None = None
    token: int = 0
    """A field that a later release adds to the state, with a `default_factory`."""
    verdict: str = ""
    """The class of a field that nothing changes."""


@dataclass
class World:
    steps: list[Step]
    runs: dict[int, Run] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    stored: dict = field(default_factory=lambda: defaultdict(list))
    """For each address, the (time, log) after each commit that reached the store."""
    clock_steps: list[float] = field(default_factory=list)
    dead: set[int] = field(default_factory=set)
    """The marks of the dead letters at the end."""

    def begin(self, mark, now, lender):
        run = Run(len(self.runs) + 1, mark, now, lender)
        self.runs[run.id] = run
        return run

    def runs_of(self, step):
        return [run for run in self.runs.values() if run.mark == step.mark]

    def step_of(self, entry):
        return self.steps[self.runs[abs(entry)].mark]
