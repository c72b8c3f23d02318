"""The states of an open run, and the ways between them."""

from typing import Final, Literal

State = Literal["arriving", "queued", "running", "paused", "ending", "gone"]

ARRIVING: Final = "arriving"  # it has a place in the mailbox, and is not yet stored
QUEUED: Final = "queued"
PLAYING: Final = "running"
PAUSED: Final = "paused"
ENDING: Final = "ending"  # its outcome is being stored
GONE: Final = "gone"  # it has ended, or is left to the store for a later instance

TRANSITIONS: Final[dict[State, frozenset[State]]] = {
    ARRIVING: frozenset({QUEUED, GONE}),
    QUEUED: frozenset({PLAYING, PAUSED, ENDING, GONE}),
    PLAYING: frozenset({PAUSED, ENDING, GONE}),
    PAUSED: frozenset({ENDING, GONE}),
    ENDING: frozenset({GONE}),
    GONE: frozenset(),
}
