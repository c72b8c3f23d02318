"""Which other domains may call into a domain, call one of its actors, or stop one."""

from collections.abc import Iterable
from typing import NamedTuple

from unknot.core.address import check_domain_name
from unknot.core.errors import CallDenied
from unknot.transport.workload import CallKind

Names = frozenset[str] | None
"""None stands for every domain."""


class Access(NamedTuple):
    """A domain's `allow` and `admins`."""

    domain: str
    allow: Names = None
    admins: Names = None

    def check_domain(self, sender: str, kind: CallKind) -> None:
        """Before the address is looked up, so that a stranger cannot learn which actors exist."""
        if kind == "stop" and self.admins is not None:
            if sender not in self.admins:
                raise CallDenied(
                    f"domain {self.domain} does not let {sender} stop its actors: "
                    f"its owner must add {sender!r} to `admins`"
                )
        elif self.allow is not None and sender not in self.allow:
            raise CallDenied(
                f"domain {self.domain} does not take calls from {sender}: "
                f"its owner must add {sender!r} to `allow`"
            )

    def is_admin_stop(self, kind: CallKind) -> bool:
        """Whether a call that passed `check_domain` is exempt from its actor's `allow`."""
        return kind == "stop" and self.admins is not None


def check_actor(sender: str, address: str, allow: frozenset[str]) -> None:
    if sender not in allow:
        raise CallDenied(
            f"{address} does not take calls from {sender}: "
            f"its owner must add {sender!r} to that actor's `allow`"
        )


def domain_names(option: str, names: Iterable[str] | None) -> frozenset[str] | None:
    if names is None:
        return None
    if isinstance(names, str):
        raise TypeError(f"{option} takes a list of domain names: write {option}=[{names!r}]")
    if not isinstance(names, Iterable):
        raise TypeError(f"{option} takes a list of domain names, or None for all, not {names!r}")
    checked = frozenset(names)
    for name in checked:
        check_domain_name(name)
    return checked
