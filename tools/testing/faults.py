"""What may go wrong in a simulation. Times are virtual seconds from its start."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from unknot.core.address import check_domain_name
from unknot.core.checks import require_positive, require_type


class BadSetUp(ValueError):
    """A mistake in the test's own set-up that only a run could show.

    It is no finding about the app.
    """


def _require_list(name: str, value: object) -> None:
    if not isinstance(value, Collection):  # a generator would be used up by the checks
        raise TypeError(f"{name} must be a list, not {value!r}")


def _require_range(name: str, value: tuple[float, float]) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is a range, such as (0.001, 0.005), not {value!r}")
    require_positive(f"the least {name}", value[0], or_zero=True)
    require_positive(f"the greatest {name}", value[1], or_zero=True)
    if value[0] > value[1]:
        raise ValueError(f"{name} is (least, greatest), not {value!r}")


class Partition(Struct, frozen=True):
    """A fault in which, for a time, nothing passes between some domains and all the others.

    Args:
        domains: The names of the domains on one side.
        start: When it begins, in virtual seconds.
        end: When it heals. None means never.

    Raises:
        TypeError, ValueError: A name is malformed, or a time is out of range.
    """

    domains: Sequence[str]
    start: float = 0.0
    end: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.domains, str):
            raise TypeError(f"a Partition takes a list of domains: write [{self.domains!r}]")
        _require_list("domains", self.domains)
        for name in self.domains:
            check_domain_name(name)
        require_positive("start", self.start, or_zero=True)
        if self.end is not None:
            require_positive("end", self.end)
            require_positive("end - start", self.end - self.start)

    def separates(self, one: str, other: str, now: float) -> bool:
        """Whether it stands between the domains `one` and `other` at the time `now`."""
        active = self.start <= now and (self.end is None or now < self.end)
        return active and (one in self.domains) != (other in self.domains)


class Crash(Struct, frozen=True):
    """A domain dies as if its process were killed: no hook runs, and its peers are not told.

    Args:
        domain: Its name, or that of some clients. It must have started by then.
        at: When it dies, in virtual seconds.
        restart_after: The seconds after which it comes back, with the kinds that the scenario
            hosted and new instances of the actors that it spawned. None means never.

    Raises:
        TypeError, ValueError: The name is malformed, or a time is out of range.
    """

    domain: str
    at: float
    restart_after: float | None = None

    def __post_init__(self) -> None:
        check_domain_name(self.domain)
        require_positive("at", self.at, or_zero=True)
        if self.restart_after is not None:
            require_positive("restart_after", self.restart_after, or_zero=True)


class Faults(Struct, frozen=True):
    """What goes wrong in a simulation. Times are virtual seconds, and shares run from 0 to 1.

        Faults(delay=(0.001, 0.05), loss=0.1, crashes=[Crash("beta", at=90)])

    Args:
        delay: The least and the most that a packet between domains takes.
        loss: The share of packets that are lost.
        duplicate: The share of packets that arrive twice.
        partitions: The times at which domains are cut off.
        crashes: The times at which domains die.
        until: When loss, duplication and the store's failures stop. None means never.
        store_delay: The least and the most that a read or a commit of the store takes.
        store_failure: The share of commits that fail.
        store_lost_ack: The share of commits whose outcome, good or bad, is reported as unknown.

    Raises:
        TypeError, ValueError: A setting is of the wrong type, or out of range.
    """

    delay: tuple[float, float] = (0.0, 0.0)
    loss: float = 0.0
    duplicate: float = 0.0
    partitions: Sequence[Partition] = ()
    crashes: Sequence[Crash] = ()
    until: float | None = None
    store_delay: tuple[float, float] = (0.0, 0.0)
    store_failure: float = 0.0
    store_lost_ack: float = 0.0

    def __post_init__(self) -> None:
        _require_range("delay", self.delay)
        _require_range("store_delay", self.store_delay)
        for name in ("loss", "duplicate", "store_failure", "store_lost_ack"):
            share = getattr(self, name)
            require_positive(name, share, or_zero=True)
            if share > 1:
                raise ValueError(f"{name} is a share from 0 to 1, not {share!r}")
        _require_list("partitions", self.partitions)
        _require_list("crashes", self.crashes)
        for partition in self.partitions:
            require_type("each of partitions", partition, Partition)
        for crash in self.crashes:
            require_type("each of crashes", crash, Crash)
        if self.until is not None:
            require_positive("until", self.until, or_zero=True)

    def last_change(self) -> float:
        """After this time the network stays as it is."""
        times = [self.until or 0.0]
        times += [partition.end or partition.start for partition in self.partitions]
        times += [crash.at + (crash.restart_after or 0.0) for crash in self.crashes]
        return max(times)
