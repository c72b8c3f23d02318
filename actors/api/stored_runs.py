"""Stored runs, as tools that lack the app's code may show them."""

from typing import Any

from msgspec import msgpack
from msgspec.structs import asdict

from unknot.actors.durable.runs.journal import FEED, STEPS
from unknot.actors.durable.runs.records import Outcome, read_item, read_record
from unknot.actors.durable.scheduled import payload_of
from unknot.storage.rows import RUN_KEY, RUNS, Entry, ScheduledCall
from unknot.values import to_json


def run_of(call: ScheduledCall) -> str | None:
    """The calling domain and the id of the open run that this row holds, if it holds one."""
    origin = payload_of(call).origin if call.target == RUNS else None
    return origin.run_key.removeprefix(RUN_KEY) if origin else None


def entry_as_json(entry: Entry) -> Any:
    """An entry of any log: a state's, or a run's steps or feed."""
    if not entry.log.startswith((STEPS + RUN_KEY, FEED + RUN_KEY)):
        return to_json(entry.data)
    record = (read_record if entry.log.startswith(STEPS) else read_item)(entry.data)
    fields = asdict(record)
    fields.pop("digest", None)
    if data := fields.pop("data", None):
        is_error = isinstance(record, Outcome) and record.kind == "error"
        fields["value"] = _error_text(data) if is_error else to_json(data)
    return {"record": type(record).__name__, **fields}


def _error_text(data: bytes) -> str:
    """The app's classes may not be loaded, so the exception is not made."""
    name, text, *_ = msgpack.decode(data)
    return f"{name}: {text}" if name else str(text)
