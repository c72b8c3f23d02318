"""Errors as outside callers are told of them, and as our clients read them back."""

from typing import Any

import msgspec

from unknot.actors.api import failures
from unknot.bridges.advice import advice
from unknot.bridges.json_schemas import Json
from unknot.core.errors import (
    DomainUnreachable,
    RemoteError,
    SLALoadAssumptionUncertifiable,
    UnknotError,
)
from unknot.core.log import MAX_ERROR_TEXT, text_of
from unknot.transport.workload import ErrorInfo


def explain(error: BaseException) -> str:
    """What the caller is told: as at a border, a name and a message, and never a traceback."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(explain, error.exceptions))
    if isinstance(error, DomainUnreachable):  # its cause can name a server's address
        error = DomainUnreachable("a domain cannot be reached: try later", started=error.started)
    if isinstance(error, RemoteError):  # a library's message may hold a URL with its key
        return f"RemoteError: the handler raised {error.type_name}, and the server's log has more."
    if isinstance(error, UnknotError):
        return advice(error)
    return f"{type(error).__name__}: {text_of(error)}"


def details_of(error: Exception) -> dict[str, Json]:
    """The error's name, `started`, and the other fields of one of our own."""
    info = failures.describe(error)
    details: dict[str, Any] = {"error": info.type_name, "started": True}
    if info.family == "unknot":
        details |= msgspec.json.decode(msgspec.json.encode(info.fields))
    if isinstance(error, SLALoadAssumptionUncertifiable) and error.started:
        details["counters"] = []  # they were offered for a task further down
    return details


def error_from(details: Json, text: str, label: str) -> UnknotError | None:
    """The error that `details_of` described, or None if `details` is something else."""
    match details:
        case {"error": str(name), "started": bool() | None as started}:
            message = text[:MAX_ERROR_TEXT].removeprefix(f"{name}: ")
            error = failures.revive(ErrorInfo("unknot", name[:200], message, details), label)
            if isinstance(error, UnknotError):
                error.started = started
                return error
    return None


def remote_error(label: str, kind: str, text: str, started: bool | None) -> RemoteError:
    reason = text[:MAX_ERROR_TEXT] or "it gave no reason"
    return RemoteError(f"{label} failed: {reason}", type_name=kind, started=started)
