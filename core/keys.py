"""The key of a call: what its receiver knows a repeat of it by."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

MAX_KEY_LENGTH: Final = 256

KeyKind = Literal["once", "task", "call", "step", "run"]
"""The kinds are stored in receipts, so their names cannot change.

    kind   made by         a durable callee           any other callee
    once   once()          stores the reply           refuses the call
    task   delegate(key=)  stores the reply           an executor keeps the outcome in memory
    call   schedule()      stores the tick that ran   ignores the key
    step   a step's call   stores the reply           ignores the key
    run    start()         stores the run             refuses the call

A resumable handler takes a key of any kind for its run's id.
"""

KEPT_SECONDS: Final[dict[KeyKind, float]] = {
    "once": 25 * 3600.0,  # an hour more than is promised, for a clock that is set forward
    "task": 3600.0,
    # Two days more than a scheduled call is sendable, for clocks that differ and long queues.
    "call": 30 * 86_400.0,
    "step": 30 * 86_400.0,
}


class CallKey(Struct, frozen=True, array_like=True, gc=False):
    """A call's key. It belongs to the sending domain, so no domain can use up or read another's."""

    kind: KeyKind
    text: Annotated[str, Meta(max_length=300)]
    """The caller's own key, or a scheduled call's id."""
    fingerprint: bytes = b""
    """For `once`, a digest of the method and arguments as the caller sent them."""
    tick: float = 0.0
    """For a scheduled call, when it fell due."""
    has_failed: bool = False
    """For a scheduled call, whether its handler has failed before."""
    retries_deadlocks: bool = False
    """Set by `retrying`: an attempt that gave way in a deadlock is not the key's outcome."""
    budget: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    """For `start`, what the run may spend."""

    @property
    def may_be_resent(self) -> bool:
        """Whether the call may go to its receiver's successor, though it may have run."""
        return self.kind in ("once", "call")

    def name(self, domain: str, method: str) -> str:
        """What an actor keeps it under. Two calls of one name are one call, or else a mistake."""
        if self.kind in ("once", "call"):
            return f"{self.kind} {domain} {self.text}"
        return f"{self.kind} {domain} {method} {self.text}"


def check_key_text(what: str, text: object) -> None:
    """Raise unless `text` is short, printable and not empty. `what` names it in the error."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {text!r}")
    if not 0 < len(text) <= MAX_KEY_LENGTH or not text.isprintable():
        raise ValueError(
            f"{what} must be 1 to {MAX_KEY_LENGTH} printable characters, not {text[:80]!r}"
        )
