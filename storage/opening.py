"""From what a user writes for `store=` to a store that is not yet open."""

import os
import re
from importlib.util import find_spec

from unknot.storage.store import Store

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_DAMAGED_URL = re.compile(r"postgres(ql)?:/", re.IGNORECASE)
"""Taken for a path, it would be shown in an error with its password."""
_KEYWORDS = re.compile(r"(^|\s)(host|dbname|password)\s*=")
"""libpq's other way to name a database."""


def store_at(location: str | os.PathLike[str] | Store) -> Store:
    """Each kind is imported only when it is asked for."""
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"a store is a path or a postgresql:// URL, not {type(location).__name__}")
    text = os.fspath(location)
    if url := _URL.match(text):
        if url[1].lower() in ("postgresql", "postgres"):
            return _postgres_at(url[1].lower() + text[url.end(1) :])
        # Only the scheme is shown, since the rest may hold a password.
        raise ValueError(
            f"a store cannot be a {url[1]}:// URL: give a SQLite file's path, such as 'shop.db', "
            "or a postgresql:// URL"
        )
    if _DAMAGED_URL.search(text):
        raise ValueError(
            "a store's URL must begin with postgresql://, and this one does not: take away any "
            "quotes or spaces, and give it as a str, since a Path drops one of the slashes"
        )
    if _KEYWORDS.search(text):
        raise ValueError(
            "a store cannot be given by keywords such as host=: write a postgresql:// URL"
        )
    if text in ("", ":memory:"):
        raise ValueError(f"a store is a file, such as 'shop.db': {text!r} would keep nothing")
    from unknot.storage.sqlite import SqliteStore

    return SqliteStore(text)


def _postgres_at(url: str) -> Store:
    if find_spec("asyncpg") is None:
        raise ModuleNotFoundError(
            'a postgresql:// store needs the `postgres` extra: run pip install ".[postgres]" '
            "in a clone of unknot",
            name="asyncpg",
        )
    from unknot.storage.postgres import PostgresStore

    return PostgresStore(url)
