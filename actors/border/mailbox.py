"""The domain actor's mailbox. It passes messages straight on, unless a recovery holds its turn."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from unknot.actors.border import failures
from unknot.actors.border.inbound import MAX_OPEN_BYTES, MAX_OPEN_CALLS, size_of
from unknot.transport.errors import CallDenied, UnknotError
from unknot.transport.recovery import Abort
from unknot.transport.workload import Failure, Request

if TYPE_CHECKING:
    from unknot.actors.core import Core


class DomainMailbox:
    def __init__(self, domain: "Core") -> None:
        self._domain = domain
        self.held = False
        # Keyed by sender and id, so that a cancel finds its call and a repeated abort merges.
        # None is the domain's own recovery, asking for a turn.
        self._letters: OrderedDict[tuple[str, object], Request | Abort | None] = OrderedDict()
        self._bytes = 0

    def put(self, sender: str, letter: Request | Abort) -> None:
        if not self.held:
            self._open(sender, letter)
        elif len(self._letters) < MAX_OPEN_CALLS and self._bytes < MAX_OPEN_BYTES:
            self.withdraw(sender, letter.id)
            self._letters[sender, letter.id] = letter
            self._bytes += size_of(letter) if isinstance(letter, Request) else 0
        elif isinstance(letter, Request):
            full = f"the mailbox of domain {self._domain.name} is full: try again later"
            self._refuse(sender, letter, CallDenied(full))

    def ask_turn(self) -> None:
        self._letters["", object()] = None
        self._serve()

    def end_turn(self) -> None:
        self.held = False
        self._serve()

    def withdraw(self, sender: str, letter_id: object) -> Request | Abort | None:
        letter = self._letters.pop((sender, letter_id), None)
        if isinstance(letter, Request):
            self._bytes -= size_of(letter)
        return letter

    def peer_lost(self, peer: str) -> None:
        for key in [key for key in self._letters if key[0] == peer]:
            self.withdraw(*key)

    def clear(self, error: Callable[[str], UnknotError]) -> None:
        """`error` is given each waiting call's label."""
        for sender, letter_id in list(self._letters):
            if isinstance(letter := self.withdraw(sender, letter_id), Request):
                self._refuse(sender, letter, error(f"{letter.address}.{letter.method}"))

    def _serve(self) -> None:
        while self._letters and not self.held:
            sender, letter_id = next(iter(self._letters))
            if (letter := self.withdraw(sender, letter_id)) is None:
                self.held = True
                self._domain.watcher.take_turn()
            else:
                self._open(sender, letter)

    def _open(self, sender: str, letter: Request | Abort) -> None:
        if isinstance(letter, Request):
            self._domain.inbound.receive(sender, letter)
        else:
            self._domain.watcher.receive(sender, letter)

    def _refuse(self, sender: str, request: Request, error: UnknotError) -> None:
        self._domain.send_quietly(sender, Failure(request.id, failures.describe(error)))
