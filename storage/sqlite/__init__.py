"""The store in one SQLite file."""

from unknot.storage.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
