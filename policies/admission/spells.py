"""Finds a slow spell that is over, so that it can be dropped from a history of service times.

Age alone cannot tell what to drop. A heavy tail's slow runs are old too, and they will come again.
They are scattered through the history, though, while a spell's stand together.
"""

from collections.abc import Callable, Sequence
from math import lgamma, log

_LEAST_RUNS_SINCE = 5
_BY_CHANCE = log(1e-3)
_BY_CHANCE_IF_SPARSE = log(1e-8)
"""A heavy tail often pauses, and a long history offers many stretches to test."""
_STILL_GOING = 0.01
_TIE = 0.99

_FLUKE_RUNS = 2
_FLUKE_SLOWER_BY = 3.0
_FLUKE_RUNS_SINCE = 15
_FLUKE_HISTORY = 200


def find_spell(
    runs: Sequence[float], old: int, is_over: Callable[[int, int], bool]
) -> range | None:
    """The places of a spell within the first `old` of `runs`, which are seconds, oldest first.

    It takes the longest run, then the two longest, and so on, and asks whether they stand closer
    together than chance would put them. It returns the stretch that is the least likely by chance.
    `is_over` says whether a spell from one place to another ended long enough ago.
    """
    total = len(runs)
    longest = sorted(range(total), key=runs.__getitem__, reverse=True)
    first, last, spell, least_chance = total, -1, None, _BY_CHANCE
    for slow, place in enumerate(longest, 1):
        first, last = min(first, place), max(last, place)
        since, width = total - 1 - last, last + 1 - first
        if last >= old or since < _LEAST_RUNS_SINCE:
            break
        this, shorter = runs[place], runs[longest[slow]]
        if shorter >= _TIE * this:
            continue  # equal runs are sorted by place, so they would seem to stand together
        if not is_over(first, last):
            continue
        chance = log(total) + _log_choose(width - 1, slow - 1) - _log_choose(total, slow)
        is_clear = chance < _BY_CHANCE_IF_SPARSE or 2 * slow >= width
        if is_clear and chance < least_chance and (1 - slow / width) ** since < _STILL_GOING:
            spell, least_chance = range(first, last + 1), chance
        elif spell is None and _is_fluke(width, since, total) and this > _FLUKE_SLOWER_BY * shorter:
            spell = range(first, last + 1)
    return spell


def _is_fluke(width: int, since: int, total: int) -> bool:
    """A run or two, such as a warm-up, prove no spell. In a short history they still rule it."""
    return width <= _FLUKE_RUNS and since >= _FLUKE_RUNS_SINCE and total < _FLUKE_HISTORY


def _log_choose(count: int, chosen: int) -> float:
    return lgamma(count + 1) - lgamma(chosen + 1) - lgamma(count - chosen + 1)
