"""Turns completed a second, in a bounded number of equal bars."""

import math
from collections import defaultdict

from unknot.dashboard.view import Bar

MAX_BARS = 80


class Throughput:
    """The bars of the chart.

    Bars begin at multiples of their width, which only doubles, so a live chart stands still.
    """

    def __init__(self, width: float, start: float = 0.0) -> None:
        self._width, self._start, self._end = width, start, start
        self._turns: dict[int, float] = defaultdict(float)

    def add(self, start: float, end: float, turns: int) -> None:
        """The turns were counted by two samples of one process, and are spread between them."""
        self._end = max(self._end, end)
        while self._end - self._start > MAX_BARS * self._width:
            self._width *= 2
            halves, self._turns = self._turns, defaultdict(float)
            for index, count in halves.items():
                self._turns[index // 2] += count
        if end <= start:
            self._turns[math.ceil(end / self._width) - 1] += turns
            return
        for index, left, right in self._pieces(max(start, self._start), end):
            self._turns[index] += turns * (right - left) / (end - start)

    def forget_before(self, time: float) -> None:
        first = int(time // self._width)
        self._start = max(self._start, first * self._width)
        self._turns = defaultdict(float, {at: n for at, n in self._turns.items() if at >= first})

    def bars(self) -> list[Bar]:
        """A bar at either end is only as wide as the time that samples cover."""
        return [
            Bar(left, right, self._turns.get(index, 0.0) / (right - left))
            for index, left, right in self._pieces(self._start, self._end)
        ]

    def _pieces(self, start: float, end: float) -> list[tuple[int, float, float]]:
        width = self._width
        indexes = range(int(start // width), math.ceil(end / width))
        pieces = ((at, max(start, at * width), min(end, (at + 1) * width)) for at in indexes)
        return [piece for piece in pieces if piece[2] > piece[1]]
