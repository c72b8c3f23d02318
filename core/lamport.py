"""The Lamport clock that orders recovery tickets."""

MAX_TIME = 2**48
_MAX_JUMP = 2**20


class LamportClock:
    """A domain's logical clock. It ticks once for each ticket, since only tickets need an order."""

    __slots__ = ("time",)

    def __init__(self) -> None:
        self.time = 0

    def tick(self) -> int:
        self.time = min(self.time + 1, MAX_TIME)
        return self.time

    def observe(self, time: int) -> None:
        # Safety needs only a total order, so a peer is not allowed to use up the range at once.
        self.time = max(self.time, min(time, self.time + _MAX_JUMP))
