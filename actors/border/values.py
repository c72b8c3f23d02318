"""A handler's arguments and replies as they cross a border, each checked against its annotation.

`Decoders` owns a domain's codecs, and remembers which losses it has already reported.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Final, get_args

from unknot import values
from unknot.actors.border.refs import DomainRefs
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Home
from unknot.core.errors import InvalidCall
from unknot.core.events import ValueTrimmed
from unknot.transport.link import MAX_MESSAGE_BYTES
from unknot.values import Codec, Trim, Unfit

_MAX_ARGUMENTS: Final = 1024
_MAX_HANDLERS: Final = 4096
_MAX_REPORTED: Final = 256
"""How many trimmed fields are reported for one parameter. A caller can make up any number."""
_BY_KEYWORD: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_SIMPLE: Final = (type(None), bool, int, float, str)
_REFS: Final = DomainRefs()
_encode: Final = values.encode


class Encoded:
    """An argument that was encoded earlier, as for the store. It is sent as it is."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def encode(value: object) -> bytes:
    """Raises `ValueError`, with the cause."""
    data = value.data if type(value) is Encoded else _encode(value, _REFS)
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(too_large(len(data)))
    return data


def encode_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[bytes], dict[str, bytes]]:
    """Raises `ValueError`, with the cause."""
    if not kwargs and len(args) <= 1:  # one value needs no sum of sizes
        return [encode(args[0])] if args else [], {}
    if len(args) + len(kwargs) > _MAX_ARGUMENTS:
        raise ValueError(f"it has over {_MAX_ARGUMENTS} arguments: pass a list")
    encoded = [_encode_argument(number, value) for number, value in enumerate(args, 1)]
    named = {name: _encode_argument(name, value) for name, value in kwargs.items()}
    size = sum(map(len, [*encoded, *named.values(), *map(str.encode, named)]))
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(too_large(size))
    return encoded, named


def _encode_argument(which: int | str, value: object) -> bytes:
    try:
        return encode(value)
    except ValueError as error:
        raise ValueError(f"in argument {which!r:.80}, {error}") from None


def too_large(size: int) -> str:
    return f"it comes to {size:,} bytes, and a message may hold 16 MiB: split it, or stream it"


class _Parameter:
    """One parameter of one handler, or its return value."""

    def __init__(self, home: Home, handler: Handler, name: str) -> None:
        try:
            self.codec = Codec(annotation_of(handler, name))
        except Exception as error:
            raise values.uncheckable(error) from None
        self.address = ""
        """Of the call that is being decoded."""
        self.verified = False
        self._home, self._method, self._name = home, handler.name, name
        self._reported: set[str] = set()

    def report(self, trim: Trim) -> None:
        field = self._name + trim.place.removeprefix("$")[:300]
        if field not in self._reported and len(self._reported) < _MAX_REPORTED:
            self._reported.add(field)
            details = {"address": self.address, "method": self._method, "reason": trim.reason}
            self._home.events.emit(ValueTrimmed, field=field, **details)


class Decoders:
    """A domain's decoders of arguments and replies. They report what they trim as its events."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._parameters: dict[Handler, dict[str, _Parameter]] = {}

    def arguments(
        self,
        refs: DomainRefs,
        handler: Handler,
        address: str,
        args: Sequence[bytes],
        kwargs: dict[str, bytes],
    ) -> tuple[list[Any], dict[str, Any]]:
        if kwargs or len(args) not in handler.arities:
            handler.check_arguments(address, args, kwargs)
        names = handler.positional
        if len(args) > len(names):
            names = names + [_variadic(handler, "VAR_POSITIONAL")] * (len(args) - len(names))
        name = ""
        try:
            if len(args) == 1 and not kwargs:  # the loops cost more than a small value's decoding
                name = names[0]
                return [self.decode(refs, handler, address, name, args[0])], {}
            decoded = []
            for name, data in zip(names, args):  # noqa: B905
                decoded.append(self.decode(refs, handler, address, name, data))
            named = {}
            for name, data in kwargs.items():
                parameter = handler.signature.parameters.get(name)
                ordinary = parameter is not None and parameter.kind in _BY_KEYWORD
                slot = name if ordinary else _variadic(handler, "VAR_KEYWORD")
                named[name] = self.decode(refs, handler, address, slot, data)
        except ValueError as error:
            raise InvalidCall(
                f"argument {name[:80]!r} of {address}.{handler.name} was refused: {error}. "
                f"It is declared as {handler.name}{handler.signature}"
            ) from None
        return decoded, named

    def decode(
        self, refs: DomainRefs, handler: Handler, address: str, name: str, data: bytes
    ) -> Any:
        """`name` is a parameter's, or "return". Raises `ValueError`, with the cause."""
        try:
            parameter = self._parameters[handler][name]
        except KeyError:
            parameter = self._add(handler, name)
        parameter.address = address
        try:
            return parameter.codec.decode(data, refs, parameter.report)
        except ValueError:
            # A bridge or an agent library fills in defaults, and a default need not fit.
            for default in _defaults(handler, name):
                if type(default) in _SIMPLE and data == encode(default):
                    return default
            raise

    def verify_return(self, handler: Handler, address: str) -> None:
        """Raise `InvalidCall` now if no reply could be read, and not after the handler has run."""
        try:
            try:
                returned = self._parameters[handler]["return"]
            except KeyError:
                returned = self._add(handler, "return")
            if not returned.verified:
                returned.codec.verify(_REFS)
                returned.verified = True
        except Unfit as error:
            raise InvalidCall(
                f"{address}.{handler.name} was not called, since its reply could not be read: "
                f"{error}. The ref says {handler.cls.__name__}.{handler.name}{handler.signature}"
            ) from None

    def _add(self, handler: Handler, name: str) -> _Parameter:
        parameter = _Parameter(self._home, handler, name)
        if len(self._parameters) >= _MAX_HANDLERS:
            self._parameters.clear()
        self._parameters.setdefault(handler, {})[name] = parameter
        return parameter


def annotation_of(handler: Handler, name: str) -> Any:
    """Resolved alone, so that one annotation which cannot be resolved spoils no other."""
    signature = handler.signature
    written = (
        signature.return_annotation if name == "return" else signature.parameters[name].annotation
    )
    if written is signature.empty:
        return Any
    namespace = getattr(inspect.unwrap(handler.function), "__globals__", {})
    annotation = values.hint_in_method(handler.cls, handler.name, written, namespace)
    if name == "return" and handler.streams:
        return next(iter(get_args(annotation)), Any)
    return annotation


def _defaults(handler: Handler, name: str) -> list[Any]:
    """A parameter's own default, and those in pydantic's `Field`s."""
    if (parameter := handler.signature.parameters.get(name)) is None:
        return []
    given = [parameter.default, *getattr(annotation_of(handler, name), "__metadata__", ())]
    return [given[0], *(each.default for each in given if type(each).__name__ == "FieldInfo")]


def _variadic(handler: Handler, kind: str) -> str:
    parameters = handler.signature.parameters.values()
    return next(parameter.name for parameter in parameters if parameter.kind.name == kind)
