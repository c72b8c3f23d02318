"""The token that an outside party is given, and brings back with a call.

A token is a version letter, a random secret, and the name of the domain that waits. A process that
knows nothing else needs that name in order to ask. It is masked by the secret, so that two tokens
look unrelated and no name lies in others' logs. Masking is not encryption: it needs no key.
"""

import base64
import hashlib
import re
import secrets
from typing import Annotated, Final, Literal

from msgspec import Meta

from unknot.core.address import NODE_NAME

OUTSIDE: Final = "(outside)"
"""An outside party's address is this, a slash and its name. No domain can be called so."""

Ending = Literal["returned", "failed", "expired"]
"""How a wait on an outside party ended. Its call-backs go on only if it returned."""

MAX_TOKENS: Final = 8
"""How many tokens one call carries: its sender's own, and those of other apps."""
TOKEN_PATTERN: Final = re.compile(r"[A-Za-z0-9_-]{22,128}")
"""Loose, so that the tokens of a later version are passed on too."""

Token = Annotated[str, Meta(pattern=rf"\A{TOKEN_PATTERN.pattern}\Z")]
Tokens = Annotated[tuple[Token, ...], Meta(max_length=MAX_TOKENS)]

_VERSION: Final = "1"
_SECRET_BYTES: Final = 18
_NAME_BYTES: Final = 75  # the longest name, padded so that its length does not show


def new_token(domain: str) -> str:
    secret = secrets.token_bytes(_SECRET_BYTES)
    name = _masked(domain.encode().ljust(_NAME_BYTES), secret)
    return _VERSION + base64.urlsafe_b64encode(secret + name).decode()


def issuer_of(token: str) -> str | None:
    """The domain that the token claims to be from, or None if it is none of this version."""
    if token[0] != _VERSION or len(token) != 1 + (_SECRET_BYTES + _NAME_BYTES) * 4 // 3:
        return None
    data = base64.urlsafe_b64decode(token[1:])
    name = _masked(data[_SECRET_BYTES:], data[:_SECRET_BYTES]).rstrip(b" ").decode("latin-1")
    return name if NODE_NAME.fullmatch(name) else None


def _masked(data: bytes, secret: bytes) -> bytes:
    mask = hashlib.shake_128(secret).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, mask, strict=True))
