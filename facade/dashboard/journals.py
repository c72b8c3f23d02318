"""Lines up the journals of several processes by their wall clocks, as one run."""

import heapq
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from unknot.dashboard.history import History
from unknot.dashboard.view import Recording
from unknot.dashboard.wording import listed
from unknot.journal.reader import JournalError, read
from unknot.journal.records import Record, Start

_MAX_SECONDS = 1e12
_ENDS_TOGETHER = 1.0
"""Processes that are stopped together close their journals about this many seconds apart."""


def merge(paths: Sequence[Path]) -> Recording:
    """Raises `JournalError`."""
    paths = list({path.resolve(): path for path in paths}.values())
    history = History()
    began: float | None = None
    ended: dict[int, float] = {}
    streams = [_timed(path, source) for source, path in enumerate(paths)]
    for time, source, record in heapq.merge(*streams, key=lambda each: each[0]):
        began = time if began is None else began
        if record is None:
            ended[source] = time
            continue
        for gone in [
            gone for gone, at in ended.items() if time > at + _ENDS_TOGETHER or gone == source
        ]:
            del ended[gone]
            history.end(gone)
        history.add(record, source, starts_at=time - began)
    title = listed([path.name.encode(errors="replace").decode() for path in paths])
    return Recording(title, [history.run(title)])


def _timed(path: Path, source: int) -> Iterator[tuple[float, int, Record | None]]:
    """By the wall clock, with None after each run. A file's runs never overlap."""
    offset, time = 0.0, -math.inf
    for record in read(path):
        if isinstance(record, Start):
            if time > -math.inf:
                yield time, source, None
            offset = max(time, record.unix_time) - record.time
        time = max(time, record.time + offset)
        if not max(abs(time), abs(record.time)) < _MAX_SECONDS:
            raise JournalError(f"{path} holds a time that no clock gives: near {record.time:g}")
        yield time, source, record
    yield time, source, None
