"""Names of domains and actors, and their addresses: `"domain/name"` and `"domain/kind/key"`."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from unknot.core.checks import require_type

Role = Literal["sole", "spread", "client"]

MAX_ACTOR_NAME = 200
MAX_KIND = 32
MAX_KEY = 200
"""With the longest domain and kind, an address fits the 300 characters of a request."""

# A domain's name becomes one token of a NATS subject, so it holds no dot or wildcard.
DOMAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
NODE_NAME = re.compile(rf"{DOMAIN_NAME.pattern}(~[nc][0-9a-f]{{9}})?")
"""What links and the wait graph call a domain's part in one process. An ordinary domain's one node
has the domain's name. A node of a spread domain adds `~n` and a random tag, and a client `~c`."""
# `isprintable` refuses these joiners and spaces, which Persian, emoji and Japanese names hold.
_ALSO_PRINTABLE = dict.fromkeys(map(ord, "\u200c\u200d\u00a0\u3000"))


def node_name(domain: str, role: Role, random_hex: str) -> str:
    """A name that no other process has."""
    if role == "sole":
        return domain
    return f"{domain}~{'n' if role == 'spread' else 'c'}{random_hex[:9]}"


def domain_of(node: str) -> str:
    """The domain that a node acts for, which is all that trust goes by."""
    return node.partition("~")[0]


def is_spread_node(node: str) -> bool:
    """Whether the node answers to its domain's name together with others."""
    return "~n" in node


def check_domain_name(name: str) -> None:
    """Raise unless `name` can name a domain."""
    require_type("a domain's name", name, str)
    if not DOMAIN_NAME.fullmatch(name):
        raise ValueError(
            f"{name[:80]!r} cannot name a domain: use 1 to 64 ASCII letters, digits, '-' and '_', "
            "starting with a letter or digit"
        )


def check_actor_name(name: str) -> None:
    """Raise unless `name` can name a spawned actor."""
    require_type("an actor's name", name, str)
    _check_part("an actor", name, MAX_ACTOR_NAME)


def check_kind(kind: str) -> None:
    """Raise unless `kind` can name a hosted kind."""
    require_type("a kind", kind, str)
    _check_part("a kind", kind, MAX_KIND)


def _check_part(what: str, name: str, longest: int) -> None:
    if not 0 < len(name) <= longest or "/" in name or " " in name or not name.isprintable():
        raise ValueError(
            f"{name[:80]!r} cannot name {what}: use 1 to {longest} printable characters, "
            "with no '/' or space"
        )


def check_key(key: str) -> None:
    """Raise unless `key` can name one actor of a hosted kind."""
    if not 0 < len(key) <= MAX_KEY or not key.translate(_ALSO_PRINTABLE).isprintable():
        raise ValueError(
            f"{key[:80]!r} cannot be a key: use 1 to {MAX_KEY} printable characters, "
            "or a hash of the text"
        )


class Address(NamedTuple):
    """The parts of an address. `parse` makes one."""

    domain: str
    kind: str
    """A hosted kind, or the name of a spawned actor."""
    key: str | None
    """None for a spawned actor."""

    @property
    def name(self) -> str:
        """All that follows the domain."""
        return self.kind if self.key is None else f"{self.kind}/{self.key}"


@lru_cache(maxsize=4096)
def parse(address: str) -> Address:
    """Split an address into its parts.

    It takes any text. `check_address` refuses one that is not an address.
    """
    domain, _, name = address.partition("/")
    kind, is_hosted, key = name.partition("/")
    return Address(domain, kind, key if is_hosted else None)


def check_address(address: str) -> None:
    """Raise unless `address` is a well-formed address."""
    require_type("an address", address, str)
    if "/" not in address:
        raise ValueError(
            f"{address[:80]!r} is not an address: write 'domain/name', such as 'alpha/planner'"
        )
    domain, kind, key = parse(address)
    check_domain_name(domain)
    if key is None:
        check_actor_name(kind)
    else:
        check_kind(kind)
        check_key(key)
