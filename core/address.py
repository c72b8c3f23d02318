"""Names of domains and actors, and their addresses: `"domain/name"` and `"domain/kind/key"`."""

import re

from unknot.core.checks import require_type

MAX_ACTOR_NAME = 200
MAX_KIND = 32
MAX_KEY = 200
"""With the longest domain and kind, an address fits the 300 characters of a request."""

# A domain's name becomes one token of a NATS subject, so it holds no dot or wildcard.
DOMAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
# `isprintable` refuses these joiners and spaces, which Persian, emoji and Japanese names hold.
_ALSO_PRINTABLE = dict.fromkeys(map(ord, "\u200c\u200d\u00a0\u3000"))


def check_domain_name(name: str) -> None:
    require_type("a domain's name", name, str)
    if not DOMAIN_NAME.fullmatch(name):
        raise ValueError(
            f"{name[:80]!r} cannot name a domain: use 1 to 64 ASCII letters, digits, '-' and '_', "
            "starting with a letter or digit"
        )


def check_actor_name(name: str) -> None:
    require_type("an actor's name", name, str)
    if not 0 < len(name) <= MAX_ACTOR_NAME or "/" in name or " " in name or not name.isprintable():
        raise ValueError(
            f"{name[:80]!r} cannot name an actor: use 1 to {MAX_ACTOR_NAME} printable characters, "
            "with no '/' or space"
        )


def check_kind(kind: str) -> None:
    require_type("a kind", kind, str)
    if not 0 < len(kind) <= MAX_KIND or "/" in kind or " " in kind or not kind.isprintable():
        raise ValueError(
            f"{kind[:80]!r} cannot name a kind: use 1 to {MAX_KIND} printable characters, "
            "with no '/' or space"
        )


def check_key(key: str) -> None:
    if not 0 < len(key) <= MAX_KEY or not key.translate(_ALSO_PRINTABLE).isprintable():
        raise ValueError(
            f"{key[:80]!r} cannot be a key: use 1 to {MAX_KEY} printable characters, "
            "or a hash of the text"
        )


def domain_of(address: str) -> str:
    """Check an address and return the name of its domain."""
    require_type("an address", address, str)
    domain, slash, name = address.partition("/")
    if not slash:
        raise ValueError(
            f"{address[:80]!r} is not an address: write 'domain/name', such as 'alpha/planner'"
        )
    check_domain_name(domain)
    kind, is_hosted, key = name.partition("/")
    if is_hosted:
        check_kind(kind)
        check_key(key)
    else:
        check_actor_name(name)
    return domain
