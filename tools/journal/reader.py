"""Reads a journal a line at a time."""

import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from unknot.journal.records import KINDS, MAX_LINE_BYTES, VERSION, Dropped, Record, Start


class JournalError(ValueError):
    """A journal that cannot be read. The message names the file, the line and the cause."""


class _Head(msgspec.Struct):
    """The fields of a line that are read first, to tell its kind and version."""

    kind: str
    version: int | None = None


_FIRST_FIELD = b'{"kind":"journal.start"'
_decode_head = msgspec.json.Decoder(_Head).decode
_DECODERS = {kind: msgspec.json.Decoder(cls).decode for kind, cls in KINDS.items()}


def read(path: Path) -> Iterator[Record]:
    """The records of a journal.

    Each run begins with a `Start`. A run's last line, if a crash cut it, becomes a `Dropped`.

    A kind that a later release added is passed over.
    """
    last: Record | None = None
    damage: JournalError | None = None
    for number, line in _lines(path):
        try:
            record = _parse(line)
        except (msgspec.ValidationError, JournalError) as error:
            raise damage or JournalError(f"{path}, line {number}: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            if damage is not None:
                raise damage from None
            damage = JournalError(f"{path}, line {number} is not a journal's record: {error}")
            continue
        if not isinstance(record, Start):
            if damage is not None:
                raise damage
            if last is None:
                raise JournalError(f"{path} is not a journal: it does not begin with journal.start")
        elif damage is not None and last is not None:
            yield Dropped(time=last.time, count=1)
        damage = None
        if record is not None:
            yield (last := record)
    if last is None:
        raise damage or JournalError(f"{path} is empty")
    if damage is not None:
        yield Dropped(time=last.time, count=1)


def begins_a_journal(head: bytes) -> bool:
    """Whether a file with these first bytes is a journal, which may be empty or cut short."""
    text = b"".join(head.removeprefix(codecs.BOM_UTF8).split())
    return text.startswith(_FIRST_FIELD) or _FIRST_FIELD.startswith(text)


def _parse(line: str) -> Record | None:
    head = _decode_head(line)
    if KINDS.get(head.kind) is Start and head.version != VERSION:
        raise JournalError(
            f"this release reads journal version {VERSION}, not {head.version}: upgrade unknot"
        )
    return _DECODERS[head.kind](line) if head.kind in _DECODERS else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise JournalError(f"{path}, line {number} is over the limit of 16 MiB")
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise JournalError(f"{path} cannot be read: {error.strerror}") from None
