"""What every suite shares: interleaved rounds, medians with their spread, and tables."""

import gc
from collections.abc import Awaitable, Callable, Mapping
from statistics import median, quantiles

from msgspec import Struct


class WrongResult(Exception):
    """A contender gave a wrong answer, so its speed means nothing."""


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise WrongResult(f"{what}: expected {expected!r}, found {found!r}")


class Figure(Struct, frozen=True):
    """A median, and the quartiles on either side of it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Figure":
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        low, _, high = quantiles(samples, method="inclusive")
        return cls(median(samples), low, high)

    @classmethod
    def ratio(cls, ours: list[float], theirs: list[float]) -> "Figure":
        """Round by round, so that a slow spell of the machine cancels out."""
        return cls.of([one / other for one, other in zip(ours, theirs, strict=True)])


Cell = Figure | float | int | str


class Chart(Struct, frozen=True):
    """Asks for a table to be drawn as `<key>.svg`: a panel for each of `columns`, a bar a row."""

    columns: list[str]
    omit: str | None = None
    """Rows whose labels end with this are left out."""


class Table(Struct, frozen=True):
    """`rows` maps each row's label to one cell for each of `columns`, which name their units."""

    key: str
    title: str
    columns: list[str]
    rows: dict[str, list[Cell]]
    chart: Chart | None = None


class Skipped(Struct, frozen=True):
    what: str
    why: str


Finding = Table | Skipped


async def interleave(
    contenders: Mapping[str, Callable[[], Awaitable[float]]], rounds: int
) -> dict[str, list[float]]:
    """Each contender's samples. The first round warms up, and the order rotates."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            samples[name].append(await contenders[name]())
    return {name: values[1:] for name, values in samples.items()}
