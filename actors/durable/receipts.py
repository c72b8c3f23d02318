"""How a durable actor knows a call that it has already committed. It has no I/O.

A key belongs to the domain that sent it, so no domain can use up or read another's. A call made
with `once` is remembered with its reply, and a scheduled call with the tick that last ran.
"""

import hashlib
from typing import Any, Final

import msgspec

from unknot.actors.durable.scheduled import DAY, REMEMBERED_SECONDS
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import Handler
from unknot.actors.values import Refs, Unfit, encode, to_json
from unknot.storage.rows import Receipt
from unknot.transport.errors import InvalidCall
from unknot.transport.workload import Once

ONCE_SECONDS: Final = DAY + 3600
"""An hour more than is promised, for a clock that is set forward."""
MAX_KEY: Final = 256


def check_key(what: str, key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"{what} must be a str, not {key!r}")
    if not 0 < len(key) <= MAX_KEY or not key.isprintable():
        raise ValueError(f"{what} must be 1 to {MAX_KEY} printable characters, not {key[:80]!r}")


def receipt_for(call: Call, once: Once, handler: Handler, refs: Refs, now: float) -> Receipt:
    """With no reply yet. It is made before the turn, which may change its arguments."""
    try:
        check_key("its key", once.key)
        if once.tick is not None:
            key = f"call {call.caller_domain} {once.key}"
            return Receipt(call.address, key, repr(once.tick), b"", now + REMEMBERED_SECONDS)
        key = f"once {call.caller_domain} {once.key}"
        return Receipt(
            call.address, key, _fingerprint(call, handler, refs), b"", now + ONCE_SECONDS
        )
    except ValueError as error:
        raise InvalidCall(f"{call.label} cannot be made once: {error}") from None


def is_repeat(call: Call, once: Once, receipt: Receipt, earlier: Receipt) -> bool:
    """`earlier` has the same key. Raises `InvalidCall` if it was for another call."""
    if once.tick is not None:
        return once.tick <= float(earlier.fingerprint)
    if receipt.fingerprint != earlier.fingerprint:
        raise InvalidCall(
            f"{call.label} was not run: the key {once.key!r} has been used for another method or "
            "other arguments. Give each distinct call a key of its own"
        )
    return True


def _fingerprint(call: Call, handler: Handler, refs: Refs) -> str:
    """It does not depend on the order of a dict or set, or on how an argument was passed."""
    given = handler.signature.bind(*call.args, **call.kwargs).arguments
    described: dict[str, Any] = {}
    for name, value in given.items():
        default = handler.signature.parameters[name].default
        if type(value) is not type(default) or value != default:
            try:
                described[name] = to_json(encode(value, refs), classes=True)
            except Unfit as error:
                raise ValueError(f"argument {name!r} cannot be stored: {error}") from None
    text = msgspec.json.encode([call.method, described], order="sorted")
    return hashlib.sha256(text).hexdigest()
