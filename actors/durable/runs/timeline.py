"""The spans of a run's steps and waits, for the recorder. They hold names and times only."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final, Protocol

from msgspec.structs import replace

from unknot.actors.durable.runs.errors import read_error
from unknot.actors.durable.runs.records import Outcome
from unknot.actors.kernel.call import Call
from unknot.core.spans import Span, type_of

_MAX_NAME: Final = 200
"""A step's name, and a run's id, are cut to this length."""


class Stretch(Protocol):
    """A step or a wait, as a timeline needs it."""

    key: str
    name: str

    @property
    def around(self) -> "Stretch | None":
        """The step that it is in."""

    @property
    def step(self) -> "Stretch | None":
        """Itself, if it is a step."""


class Timeline:
    """Times one pass through a run. `mark` is the same for every pass, so they join up."""

    def __init__(self, turn: Call, mark: str, run_id: str) -> None:
        self._turn = turn
        self._mark = turn.mark = mark
        self._run_id = run_id[:_MAX_NAME]

    @contextmanager
    def timing(self, stretch: Stretch) -> Iterator[Callable[[Outcome, Exception | None], None]]:
        """The block carries it out. This yields what is to be told the outcome."""
        turn, home = self._turn, self._turn.home
        if not home.recorder.is_on:
            yield lambda outcome, error: None
            return
        with home.recorder.timing(self._span(stretch, home.time()), turn.chain.born) as part:

            def note(outcome: Outcome, error: Exception | None) -> None:
                part.failure = "" if error is None else type_of(error)
                part.ending = "cancelled" if outcome.kind == "cancelled" else "done"

            try:
                yield note
            except asyncio.CancelledError:
                if turn.is_cut_off and not part.is_done():
                    part.ending = "suspended"
                raise

    def recall(self, stretch: Stretch, outcome: Outcome, now: float) -> None:
        """It ended in an earlier pass. `now` and the outcome are by the domain's clock."""
        home = self._turn.home
        lead = now - home.time()
        span = self._span(stretch, outcome.began - lead)
        span = replace(span, ended=outcome.ended - lead, is_replayed=True)
        if outcome.kind == "error":
            span = replace(span, ending="failed")
            with suppress(ValueError):  # its class has gone, for which the run is about to pause
                span = replace(span, error=type_of(read_error(outcome.data)))
        elif outcome.kind in ("cancelled", "left"):
            span = replace(span, ending="cancelled")
        home.recorder.recall(span)

    def _span(self, stretch: Stretch, began: float) -> Span:
        turn, is_step = self._turn, stretch.step is stretch
        return Span(
            chain=turn.chain.name,
            mark=stretch.key,
            parent=stretch.around.key if stretch.around else self._mark,
            kind="step" if is_step else "wait",
            name=stretch.name[:_MAX_NAME],
            node=turn.home.node,
            hops=turn.hops,
            sent=began,
            started=began if is_step else None,
            ended=began,
            id=stretch.key if is_step else "",
            run=self._run_id,
        )
