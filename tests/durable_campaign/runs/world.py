"""What the handlers and clients have seen. No crash undoes it, and it imports no unknot."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

_lists = partial(defaultdict, list)


@dataclass
class Try:
    """One pass of a handler has come to a step or a wait."""

    began: float
    argument: int
    ended: float | None = None
    """Also if the pass was ended."""
    outcome: object = None
    """A value, or the name of an exception."""
    order: int | None = None
    """The world's count when it got its outcome."""


@dataclass
class Effect:
    """One execution of a step's function."""

    order: int
    key: str


@dataclass
class World:
    count: int = 0
    passes: dict = field(default_factory=_lists)
    """By job, the log on which each pass began."""
    tries: dict = field(default_factory=_lists)
    """By op and repetition, as are the `effects`."""
    effects: dict = field(default_factory=_lists)
    unwound: list = field(default_factory=list)
    """The jobs that took a step after their pass had been ended."""
    signalled: dict = field(default_factory=dict)
    cancelled: dict = field(default_factory=dict)
    """By job, when its cancel was acknowledged."""
    taken: set = field(default_factory=set)
    """The jobs that their clients know to be stored."""
    results: dict = field(default_factory=dict)
    states: dict = field(default_factory=dict)
    views: dict = field(default_factory=dict)
    feeds: dict = field(default_factory=dict)
    peeks: list = field(default_factory=list)
    watched: dict = field(default_factory=_lists)
    stored: dict = field(default_factory=_lists)
    """For each address, the (time, log) after each commit that reached the store."""

    def tick(self):
        self.count += 1
        return self.count

    def log_of(self, address):
        return self.stored[address][-1][1] if self.stored[address] else []

    def outcomes(self, op, repetition=0):
        return [each for each in self.tries[op.mark, repetition] if each.order]
