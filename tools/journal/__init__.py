"""Record what a federation does, as JSON Lines that `unknot dashboard` opens."""

from unknot.journal.writer import Journal

__all__ = ["Journal"]
