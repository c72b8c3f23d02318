"""How a durable actor knows a call that it has already committed. It has no I/O.

A key belongs to the domain that sent it, so no domain can use up or read another's. A call made
with `once` is remembered with its reply, and a scheduled call with the tick that last ran.
"""

import hashlib
from typing import Any, Final

import msgspec

from unknot.actors.border.refs import DomainRefs
from unknot.actors.border.values import annotation_of
from unknot.actors.durable.scheduled import DAY, REMEMBERED_SECONDS
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import Handler
from unknot.core.errors import AlreadyRan, InvalidCall
from unknot.storage.rows import Receipt
from unknot.transport.workload import Once
from unknot.values import Unfit, encode, outline, to_json

ONCE_SECONDS: Final = DAY + 3600
"""An hour more than is promised, for a clock that is set forward."""
MAX_KEY: Final = 256

_DIGEST_BYTES: Final = 16
_REFS: Final = DomainRefs()


def check_key(what: str, key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"{what} must be a str, not {key!r}")
    if not 0 < len(key) <= MAX_KEY or not key.isprintable():
        raise ValueError(f"{what} must be 1 to {MAX_KEY} printable characters, not {key[:80]!r}")


def fingerprint_of(address: str, handler: Handler, args: Any, kwargs: dict[str, Any]) -> bytes:
    """Two digests of a call as its caller makes it: one of all of it, and one of its lean outline.

    A call is a repeat if either is the same. The callee's classes have no part in them, and most
    changes to the caller's leave one of the two as it was.
    """
    handler.check_arguments(address, args, kwargs)
    whole: dict[str, Any] = {}
    lean: dict[str, Any] = {}
    for name, value in handler.signature.bind(*args, **kwargs).arguments.items():
        is_default = _is_default(handler, name, value)
        try:
            encode(value, _REFS)
        except Unfit as error:
            if is_default:
                continue
            raise InvalidCall(
                f"{address}.{handler.name} cannot be made once: "
                f"argument {name!r} cannot be stored: {error}"
            ) from None
        whole[name] = outline(value, Any, _REFS, lean=False)
        if not is_default:
            lean[name] = outline(value, _hint(handler, name), _REFS, lean=True)
    texts = (msgspec.msgpack.encode([handler.name, each], order="sorted") for each in (whole, lean))
    return b"".join(hashlib.sha256(text).digest()[:_DIGEST_BYTES] for text in texts)


def receipt_for(call: Call, once: Once, now: float) -> Receipt:
    """The receipt of a call that has begun, and so has no reply yet."""
    try:
        check_key("its key", once.key)
    except ValueError as error:
        raise InvalidCall(f"{call.label} cannot be made once: {error}") from None
    if once.tick is None:
        kind, mark, seconds = (
            "once",
            once.fingerprint[: 2 * _DIGEST_BYTES].hex(" ", _DIGEST_BYTES),
            ONCE_SECONDS,
        )
    else:
        kind, mark, seconds = "call", repr(once.tick), REMEMBERED_SECONDS
    key = f"{kind} {call.caller_domain} {once.key}"
    return Receipt(call.address, key, mark, b"", now + seconds, "partial")


def is_repeat(call: Call, handler: Handler, receipt: Receipt, earlier: Receipt) -> bool:
    """`earlier` has the same key. Raises `InvalidCall` if it can neither run nor be answered."""
    once = call.once
    assert once is not None
    if once.tick is None:
        _check_same(call, once, handler, receipt, earlier)
    elif once.tick != (last_tick := float(earlier.fingerprint)):
        return once.tick < last_tick
    if earlier.status == "partial":
        raise AlreadyRan(
            f"{call.label} ran in part: it committed some of its work, and then failed or was cut "
            "off. It is not run again: look at the actor's state, and finish it with another call"
        )
    return True


def _check_same(
    call: Call, once: Once, handler: Handler, receipt: Receipt, earlier: Receipt
) -> None:
    used = f"{call.label} was not run: the key {once.key!r} has been used"
    if earlier.status == "forgotten":
        raise AlreadyRan(f"{used}, and the actor has since forgotten its state and its replies")
    if " " not in earlier.fingerprint:
        if earlier.fingerprint != _as_version_1(call, handler):
            raise AlreadyRan(f"{used}, with other arguments or before their classes changed")
    elif not any(map(str.__eq__, receipt.fingerprint.split(), earlier.fingerprint.split())):
        raise InvalidCall(
            f"{used} for another method or other arguments. "
            "Give each distinct call a key of its own"
        )


def _as_version_1(call: Call, handler: Handler) -> str:
    """The fingerprint in a receipt from store version 1, which is of the arguments as they came."""
    given = handler.signature.bind(*call.args, **call.kwargs).arguments
    try:
        described = {
            name: to_json(encode(value, _REFS, verbatim=True), classes=True)
            for name, value in given.items()
            if not _is_default(handler, name, value)
        }
    except Unfit:
        return ""
    return hashlib.sha256(msgspec.json.encode([call.method, described], order="sorted")).hexdigest()


def _is_default(handler: Handler, name: str, value: object) -> bool:
    default = handler.signature.parameters[name].default
    return type(value) is type(default) and value == default


def _hint(handler: Handler, name: str) -> Any:
    try:
        return annotation_of(handler, name)
    except Exception:  # only the callee must be able to resolve it
        return Any
