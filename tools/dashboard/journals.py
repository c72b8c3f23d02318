"""Lines up the journals of several processes by their wall clocks, as one run.

Each file is read twice: first to find the runs that it holds, and then to merge them.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from unknot.dashboard.clocks import Appearances, corrections
from unknot.dashboard.history import Ending, History
from unknot.dashboard.situation import Situation
from unknot.dashboard.view import Recording
from unknot.journal.phrases import duration, listed
from unknot.journal.reader import JournalError, read
from unknot.journal.records import Calls, Record, Sample, Start
from unknot.journal.timelines import Timelines

Window = Callable[[float, float], tuple[float, float]]
"""Given the wall clock at the first record and at the last, it gives the stretch to show."""

_MAX_SECONDS = 1e12
_ENDS_TOGETHER = 1.0
"""Processes that are stopped together close their journals about this many seconds apart."""
_LATE_BEAT = 1.0
"""Seconds by which a heartbeat may be late to reach its file."""
_SILENCE_WITH_NO_BEAT = 60.0
"""After this long, a journal that has no heartbeat is taken for a dead process's."""


@dataclass
class _Run:
    """What lies between one `Start` and the next."""

    path: Path
    start: Start
    first: Record | None = None
    records: int = 1
    seconds: float = 0.0
    is_closed: bool = False
    calls: Appearances = field(default_factory=Appearances)
    is_copy: bool = False
    shift: float = 0.0
    """What corrects its wall clock."""

    @property
    def begins(self) -> float:
        return self.start.unix_time + self.shift

    def add(self, record: Record) -> None:
        self.first = self.first or record
        self.records += 1
        self.seconds = max(self.seconds, record.time - self.start.time)
        if isinstance(record, Sample):
            self.is_closed = record.last
            self.calls.add(record, self.begins + record.time - self.start.time)

    def ending(self, *, is_last: bool) -> Ending:
        if not self.start.detailed:
            return "ended"
        if self.is_closed or not is_last:
            return "stopped" if self.is_closed else "killed"
        silent_for = datetime.now(UTC).timestamp() - self.start.unix_time - self.seconds
        return (
            "cut off" if silent_for > (self.longest_silence or _SILENCE_WITH_NO_BEAT) else "running"
        )

    @property
    def longest_silence(self) -> float | None:
        """For how long it can have lived after its last record. None if that is not known."""
        return None if self.start.heartbeat is None else self.start.heartbeat + _LATE_BEAT


class _End(NamedTuple):
    """How a run ended, and within how many seconds of its last record."""

    ending: Ending
    within: float | None


def merge(
    paths: Sequence[Path], window: Window = lambda first, last: (first, last), chain: str = ""
) -> Recording:
    """The journals as one recording. Raises `JournalError`, and whatever `window` does.

    If `chain` is an id, only the chains that have it are kept, however old they are.
    """
    files = [_survey(path) for path in paths]
    runs = _without_copies([run for file in files for run in file])
    for run, shift in zip(runs, corrections([run.calls for run in runs]), strict=True):
        run.shift = shift
    began, ends = min(run.begins for run in runs), max(run.begins + run.seconds for run in runs)
    since, until = window(began, ends)
    timelines = Timelines(chain)
    history = _play(
        files, timelines, began, since - began, until - began if until < ends else math.inf
    )
    title = listed(list(dict.fromkeys(_name(run.path) for run in runs)))
    notes = [
        f"The clock of {_name(run.path)} was about {duration(abs(run.shift))} "
        f"{'behind' if run.shift > 0 else 'ahead'}, and is corrected here."
        for run in runs
        if run.shift
    ]
    shown = replace(history.run(title, unix_time=began), chains=timelines.report(min(until, ends)))
    return Recording(title, [replace(shown, notes=shown.notes + list(dict.fromkeys(notes))[:5])])


def _name(path: Path) -> str:
    return path.name.encode(errors="replace").decode()


def _survey(path: Path) -> list[_Run]:
    runs: list[_Run] = []
    for record in read(path):
        if isinstance(record, Start):
            runs.append(_Run(path, record))
        else:
            runs[-1].add(record)
        if not max(abs(runs[-1].begins), abs(record.time)) < _MAX_SECONDS:
            raise JournalError(f"{path} holds a time that no clock gives: near {record.time:g}")
    return runs


def _without_copies(runs: list[_Run]) -> list[_Run]:
    """A run may be named twice, or be in a file and its backup. The longest copy stands."""
    longest: dict[str, _Run] = {}
    for run in sorted(runs, key=lambda run: -run.records):
        run.is_copy = longest.setdefault(repr((run.start, run.first)), run) is not run
    return [run for run in runs if not run.is_copy]


def _play(
    files: list[list[_Run]], timelines: Timelines, began: float, since: float, until: float
) -> History:
    """Times count from `began`. Records before `since` only bring the situation up to date."""
    situation = Situation()
    history: History | None = None
    ended: dict[int, float] = {}
    streams = [_timed(runs, source, began) for source, runs in enumerate(files)]
    for time, source, record in heapq.merge(*streams, key=lambda each: each[0]):
        for gone, at in list(ended.items()):
            if min(time, until) > at + _ENDS_TOGETHER or gone == source:
                del ended[gone]
                (history.end if history else situation.note_end)(gone)
        if history is None and time >= since:
            history = _begin(situation, since)
            timelines.forget_ended()
        if history is not None and time > until:
            history.advance(until)
            break
        if isinstance(record, Calls):
            timelines.add(record, source, began + time - record.time)
        elif isinstance(record, _End):
            timelines.end(source, began + time)
            ended[source] = time
            if history is not None and (record.ending != "ended" or _goes_on(files, began + time)):
                history.mark_end(source, *record)
        elif history is None:
            situation.note(record, source, time)
        else:
            history.add(record, source, starts_at=time)
    return history or _begin(situation, since)


def _begin(situation: Situation, since: float) -> History:
    situation.move_to(since)
    situation.count_afresh()
    return History(situation)


def _goes_on(files: list[list[_Run]], time: float) -> bool:
    return any(run.begins + run.seconds > time + _ENDS_TOGETHER for runs in files for run in runs)


def _timed(
    runs: list[_Run], source: int, began: float
) -> Iterator[tuple[float, int, Record | _End]]:
    """Each run's records, and then how it ended. A file's runs never overlap.

    What a running app has appended since the survey is left out.
    """
    records, time = read(runs[0].path), 0.0
    for run, following in zip_longest(runs, runs[1:]):
        offset = max(time, run.begins - began) - run.start.time
        for _, record in zip(range(run.records), records, strict=False):
            if not run.is_copy:
                time = max(time, record.time + offset)
                yield time, source, record
        if not run.is_copy:
            # A run's successor in its file bounds its death, if no heartbeat does so better.
            gap = following.begins - began - time if following else 0.0
            bounds = filter(None, (run.longest_silence, max(0.0, gap)))
            yield time, source, _End(run.ending(is_last=not following), min(bounds, default=None))
