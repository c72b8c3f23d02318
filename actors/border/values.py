"""Arguments and replies as they cross a border: msgpack, checked against annotations."""

import gc
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, get_args, get_origin

from msgspec import msgpack

from unknot.actors.kernel.handlers import Handler, is_protocol
from unknot.actors.kernel.instance import Instance
from unknot.actors.kernel.outcome import text_of
from unknot.actors.kernel.wait import Home
from unknot.actors.refs import Ref, UntypedRef, as_ref, ref_class, stream_names
from unknot.transport.address import domain_of
from unknot.transport.errors import InvalidCall
from unknot.transport.link import MAX_MESSAGE_BYTES

MAX_DEPTH = 100

_REF_CODE = 1
_MAX_DECODERS = 4096
_CONTAINER_MARKS = frozenset([*range(0x80, 0xA0), 0xDC, 0xDD, 0xDE, 0xDF])  # maps and arrays
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself: flatten it"

Decode = Callable[[bytes], Any]


def _encode_unknown(value: object) -> object:
    if (ref := as_ref(value)) is not None:
        return msgpack.Ext(_REF_CODE, msgpack.encode((ref.address, stream_names(ref))))
    if is_model(type(value)):
        # By name, since a field's alias for writing need not be one that it is read by.
        return value.model_dump(mode="json", by_alias=False, round_trip=True)  # type: ignore[attr-defined]
    return as_plain_data(value)


def as_plain_data(value: object) -> object:
    for plain in (str, int, float):  # the `text` of a LangChain message is of a subclass
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be encoded: "
        "send plain data, a dataclass, a msgspec Struct, a pydantic model or a ref"
    )


_encode = msgpack.Encoder(enc_hook=_encode_unknown).encode


def encode(value: object) -> bytes:
    """Raises `ValueError`, with the cause."""
    try:
        data = _encode(value)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except Exception as error:  # a user's serialiser may raise anything
        raise ValueError(text_of(error)[:1000]) from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(too_large(len(data)))
    return data


def too_large(size: int) -> str:
    return f"it comes to {size:,} bytes, and a message may hold 16 MiB: split it, or stream it"


class Decoders:
    """A domain's own, since a ref that is decoded calls as that domain."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._cache: dict[Handler, dict[str, Decode]] = {}

    def arguments(
        self, handler: Handler, address: str, args: Sequence[bytes], kwargs: dict[str, bytes]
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
                return [self.decode(handler, name, args[0])], {}
            values = []
            for name, data in zip(names, args):  # noqa: B905
                values.append(self.decode(handler, name, data))
            named = {}
            for name, data in kwargs.items():
                parameter = handler.signature.parameters.get(name)
                ordinary = parameter is not None and parameter.kind in _BY_KEYWORD
                slot = name if ordinary else _variadic(handler, "VAR_KEYWORD")
                named[name] = self.decode(handler, slot, data)
        except ValueError as error:
            raise InvalidCall(
                f"argument {name[:80]!r} of {address}.{handler.name} was refused: {error}. "
                f"It is declared as {handler.name}{handler.signature}"
            ) from None
        return values, named

    def decode(self, handler: Handler, name: str, data: bytes) -> Any:
        """`name` is a parameter's, or "return". Raises `ValueError`, with the cause."""
        try:
            decode = self._cache[handler][name]
        except KeyError:
            decode = self._build(handler, name)
        try:
            if len(data) > MAX_DEPTH and data[0] in _CONTAINER_MARKS:
                _check_depth(data)
            return decode(data)
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except Exception as error:  # a user's validator may raise anything
            raise ValueError(text_of(error)[:1000]) from None

    def _build(self, handler: Handler, name: str) -> Decode:
        try:
            decode = self._decoder(annotation_of(handler, name))
        except Exception as error:
            raise ValueError(
                f"its annotation cannot be checked between domains ({error}): "
                "use a type that msgspec or pydantic supports, defined at module level"
            ) from None
        if len(self._cache) >= _MAX_DECODERS:
            self._cache.clear()
        self._cache.setdefault(handler, {})[name] = decode
        return decode

    def _decoder(self, annotation: Any) -> Decode:
        parts = list(_parts(annotation))
        if any(map(is_model, parts)) and not any(map(_is_actor_type, parts)):
            from pydantic import TypeAdapter

            adapter = TypeAdapter(annotation)
            plain = msgpack.Decoder(ext_hook=self._read_ref).decode
            return lambda data: adapter.validate_python(plain(data), strict=False, by_name=True)
        return msgpack.Decoder(
            _with_refs(annotation), dec_hook=self._convert, ext_hook=self._read_ref
        ).decode

    def _read_ref(self, code: int, data: memoryview) -> Ref:
        if code != _REF_CODE:
            raise ValueError(f"unknown msgpack extension {code}")
        address, streams = msgpack.decode(data, type=tuple[str, list[str]])
        domain_of(address)
        return UntypedRef(address, self._home, streams)

    def _convert(self, wanted: Any, value: object) -> object:
        wanted = get_origin(wanted) or wanted
        if wanted is object:
            return value
        if is_model(wanted):
            return wanted.model_validate(value, strict=False, by_name=True)
        if is_protocol(wanted) and not getattr(wanted, "_is_runtime_protocol", False):
            # msgspec checks a field's value with `isinstance`.
            raise TypeError(f"to use {wanted.__name__} in a field, mark it @runtime_checkable")
        if isinstance(value, Ref) and (issubclass(wanted, Ref) or _is_actor_type(wanted)):
            cls = wanted if issubclass(wanted, Ref) else ref_class(wanted)
            return cls(value.address, self._home)
        raise TypeError(f"Expected `{wanted.__name__}`, got `{type(value).__name__}`")


def annotation_of(handler: Handler, name: str) -> Any:
    """Resolved alone, so that one annotation which cannot be resolved spoils no other."""
    signature = handler.signature
    written = (
        signature.return_annotation if name == "return" else signature.parameters[name].annotation
    )
    if written is signature.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={name: written})
    namespace = getattr(inspect.unwrap(handler.function), "__globals__", {})
    local = {**vars(handler.cls), handler.cls.__name__: handler.cls}
    local = {key: value for key, value in local.items() if isinstance(value, type)}
    annotation = typing.get_type_hints(holder, namespace, local, include_extras=True)[name]
    if name == "return" and handler.streams:
        return next(iter(get_args(annotation)), Any)
    return handler.cls if annotation is typing.Self else annotation


def _variadic(handler: Handler, kind: str) -> str:
    parameters = handler.signature.parameters.values()
    return next(parameter.name for parameter in parameters if parameter.kind.name == kind)


def _parts(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _with_refs(annotation: Any) -> Any:
    """Put each actor class's ref class in its place: msgspec cannot check against a protocol."""
    origin = get_origin(annotation)
    if _is_actor_type(origin or annotation):
        return ref_class(origin or annotation)
    if not any(_is_actor_type(part) for part in _parts(annotation)):
        return annotation
    arguments = tuple(_with_refs(argument) for argument in get_args(annotation))
    return reduce(operator.or_, arguments) if origin is types.UnionType else origin[arguments]


def _is_actor_type(cls: object) -> bool:
    return is_protocol(cls) or (isinstance(cls, type) and issubclass(cls, Instance))


def is_model(cls: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


def _check_depth(data: bytes) -> None:
    """`get_referents` takes a whole level of containers apart at the speed of C."""
    level = [msgpack.decode(data, ext_hook=lambda code, data: None)]
    for _ in range(MAX_DEPTH + 1):
        if not (level := gc.get_referents(*level)):
            return
    raise RecursionError
