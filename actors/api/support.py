"""What the facade may use of the runtime, besides the public classes. None of it is public."""

from unknot.actors.actor import Actor
from unknot.actors.admission.proposing import Accept, delegate
from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation
from unknot.actors.border import failures
from unknot.actors.border.failures import text_of
from unknot.actors.border.values import MAX_DEPTH, annotation_of, as_plain_data, is_model
from unknot.actors.handlers import Handler, Handlers, is_protocol, require_async, require_plain
from unknot.actors.hub import log
from unknot.actors.ref import Ref, UntypedRef, as_ref, require_ref

__all__ = [
    "MAX_DEPTH",
    "Accept",
    "Actor",
    "Handler",
    "Ref",
    "UntypedRef",
    "annotation_of",
    "as_plain_data",
    "as_ref",
    "delegate",
    "domains_of",
    "failures",
    "federation_of",
    "handlers_behind",
    "is_closing",
    "is_model",
    "is_protocol",
    "log",
    "require_async",
    "require_plain",
    "require_ref",
    "text_of",
]


def handlers_behind(ref: Ref) -> Handlers:
    return ref._handlers


def federation_of(ref: Ref) -> Federation:
    return ref._home.hub.federation


def domains_of(federation: Federation) -> dict[str, Domain]:
    return {name: core.public for name, core in federation._domains.items()}


def is_closing(federation: Federation) -> bool:
    return federation._hub.closing
