"""The store in a PostgreSQL database. It needs the `postgres` extra."""

from unknot.storage.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
