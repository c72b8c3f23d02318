"""A domain's map from addresses to mailboxes. Only the directory changes it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable

from unknot.actors.domain.closing import Closing
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import Partition
from unknot.actors.kernel.wait import Home
from unknot.core.address import is_spread_node, parse
from unknot.core.errors import ActorNotFound, ActorStopped, DomainUnreachable, UnknotError
from unknot.core.shares import partition_of
from unknot.core.tables import remember

_MAX_REMEMBERED_STOPS = 10_000


class Directory:
    def __init__(self, home: Home, closing: Closing, on_removed: Callable[[str], None]) -> None:
        self._by_partition: defaultdict[int, dict[Mailbox, None]] | None
        self._by_partition = defaultdict(dict) if is_spread_node(home.node) else None
        self._home = home
        self._closing = closing
        self._on_removed = on_removed
        self._mailboxes: dict[str, Mailbox] = {}
        self.find: Callable[[str], Mailbox | None] = self._mailboxes.get
        self._stopped: OrderedDict[str, None] = OrderedDict()
        """Recent addresses, so that a late caller hears "stopped" and not "check the name"."""
        self.failed: dict[str, tuple[float, str]] = {}
        """When each actor stopped for good, and on what error, until it is spawned again."""
        self._turns_of_removed = 0

    def __len__(self) -> int:
        return len(self._mailboxes)

    def mailboxes(self, partition: Partition | None = None) -> list[Mailbox]:
        if partition is not None and self._by_partition is not None:
            return list(self._by_partition[partition.number])
        return list(self._mailboxes.values())

    def add(self, mailbox: Mailbox) -> None:
        assert mailbox.address not in self._mailboxes, mailbox.address
        self._mailboxes[mailbox.address] = mailbox
        self.failed.pop(mailbox.address, None)
        if self._by_partition is not None:
            self._by_partition[partition_of(mailbox.address)][mailbox] = None

    def remove(self, mailbox: Mailbox) -> None:
        if self._mailboxes.get(mailbox.address) is not mailbox:
            return
        del self._mailboxes[mailbox.address]
        if self._by_partition is not None:
            del self._by_partition[partition_of(mailbox.address)][mailbox]
        self._turns_of_removed += mailbox.completed + mailbox.guest_turns
        self._on_removed(mailbox.address)
        if not self._closing.begun and parse(mailbox.address).key is None:
            remember(self._stopped, mailbox.address, None, _MAX_REMEMBERED_STOPS)

    def note_failed(self, address: str, error_type: str) -> None:
        if parse(address).key is None:  # a hosted actor's next call starts it again
            remember(self.failed, address, (self._home.time(), error_type), _MAX_REMEMBERED_STOPS)

    def no_such_actor(self, address: str) -> UnknotError:
        name, closing = self._home.name, self._closing.begun
        if self._home.halted and not closing:
            return DomainUnreachable(f"domain {name} is down, so {address} was not called")
        if closing or address in self._stopped:
            return ActorStopped(f"{address} has stopped. Spawn it again, or call another actor")
        remedy = "spawn it" if parse(address).key is None else "host its kind"
        return ActorNotFound(f"there is no actor at {address}: check the name, or {remedy} first")

    def completed_at(self, address: str) -> int:
        mailbox = self._mailboxes.get(address)
        return mailbox.completed if mailbox is not None else 0

    def turns_completed(self) -> int:
        live = self._mailboxes.values()
        return self._turns_of_removed + sum(each.completed + each.guest_turns for each in live)

    def calls_queued(self) -> int:
        return sum(mailbox.queued for mailbox in self._mailboxes.values())
