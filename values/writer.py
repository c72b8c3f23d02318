"""Writes a value in the exact form. It needs no annotation, and changes nothing in the value."""

from collections import defaultdict, deque
from collections.abc import Callable, Container
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from typing import Any, Final

from msgspec import UNSET, Raw

from unknot.values import messages, models, standard
from unknot.values.context import Loss, Place, Refs, Trim, Unfit, UnknownType, attempt, spell
from unknot.values.detached import MISPLACED, Detached
from unknot.values.families import lineage_of
from unknot.values.format import (
    ATOMS,
    MAX_CLASSES,
    MAX_DEPTH,
    MAX_NOTES,
    PACK_ERRORS,
    PREFIX,
    TOO_DEEP,
    Document,
    are_rows,
    pack,
    pack_if_plain,
)
from unknot.values.layouts import (
    Layout,
    ModelLayout,
    PydanticDataclassLayout,
    PydanticLayout,
    UsageLayout,
    attributes_of,
    layout_of,
)
from unknot.values.legacy import cannot_encode
from unknot.values.serializers import OwnForm

_UNWRAP: Final[dict[type, Callable[[Any], object]]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
}
"""These ignore what a subclass has overridden."""
_BUILT_IN: Final = (*_UNWRAP, *standard.COLLECTION_BY_CLASS)
_NOT_A_FIELD: Final = "an attribute that is not a field is not sent"


class Remembered:
    """Plain data that was read from an instance, and is written as one again. See `migration`."""

    lineages: tuple[tuple[str, ...], ...]
    """Of its class, and then of any root models around it."""
    is_record = False

    def content(self) -> tuple[Any, list[str]]:
        """Its fields or its one value, and the names of the fields that are unset."""
        raise NotImplementedError


def write(value: object, refs: Refs, *, verbatim: bool = False, detached: bool = False) -> bytes:
    detached = detached and type(value) not in (list, tuple, set, frozenset, deque)
    try:
        return Writer(refs, verbatim=verbatim, detached=detached).document(value)
    except Unfit:
        raise
    except PACK_ERRORS:  # msgpack refused a scalar, and does not say which
        return Writer(refs, test_scalars=True, verbatim=verbatim, detached=detached).document(value)


class Writer:
    __slots__ = (
        "_classes",
        "_detached",
        "_in_model",
        "_refs",
        "_trusted",
        "_verbatim",
        "_withheld",
    )

    def __init__(
        self,
        refs: Refs,
        *,
        test_scalars: bool = False,
        in_model: bool = False,
        verbatim: bool = False,
        detached: bool = False,
    ) -> None:
        self._detached = detached
        self._verbatim = verbatim
        self._in_model = in_model
        self._refs = refs
        self._trusted = frozenset() if test_scalars else ATOMS
        self._classes: dict[tuple[str, ...], int] = {}
        self._withheld: dict[str, Trim] = {}

    def document(self, value: object, at: Place = None) -> bytes:
        root = self._node(value, at, 0)
        return PREFIX + pack(Document(root, [*self._classes], [*self._withheld.values()]))

    def _node(self, value: Any, at: Place, depth: int) -> Any:
        cls = type(value)
        if cls in ATOMS:
            if cls not in self._trusted:
                if cls is int and not -(2**63) <= value < 2**64:
                    return self._scalar(standard.LARGE_INT, value, at)
                attempt(at, pack, value)
            return value
        if depth > MAX_DEPTH:
            raise Unfit(TOO_DEEP)
        try:
            layout = layout_of(cls)
        except Exception as error:  # a model that is not fully defined
            raise Unfit(error, at) from None
        # An actor may be a dataclass too, and it goes as a ref.
        if layout is not None and not self._refs.is_actor_type(cls):
            return self._record(layout, value, at, depth)
        if (cls is list or cls is dict) and (data := pack_if_plain(value, depth)) is not None:
            return ["plain", Raw(data)]
        if cls is list and self._trusted and are_rows(value, tuple):
            return ["rows", value]
        if (collection := standard.COLLECTION_BY_CLASS.get(cls)) is not None:
            return self._collection(collection, value, at, depth)
        if (scalar := standard.SCALAR_BY_CLASS.get(cls)) is not None:
            return self._scalar(scalar, value, at)
        if isinstance(value, Detached):
            if not self._detached or depth != 1 or at is None:
                raise Unfit(MISPLACED, at)
            return ["log", value.handle()]
        if (ref := self._refs.describe(value)) is not None:
            return ["ref", *ref]
        if isinstance(value, Remembered):
            return self._remembered(value, at, depth)
        content = self._content(value, at, depth)
        return [self._number(lineage_of(cls)), content]

    def _remembered(self, value: Remembered, at: Place, depth: int) -> Any:
        content, unset = value.content()
        node = (self._fields if value.is_record else self._node)(content, at, depth)
        for lineage in value.lineages:
            node, unset = [self._number(lineage), node, *unset], []
        return node

    def _scalar(self, scalar: standard.ScalarForm, value: Any, at: Place) -> list[Any]:
        if isinstance(value, datetime | time) and standard.loses_zone(value):
            self._withhold(at, "its time zone has no name, so only its offset stays: use ZoneInfo")
        return [scalar.name, *attempt(at, scalar.split, value)]

    def _collection(
        self, collection: standard.Collection, value: Any, at: Place, depth: int
    ) -> list[Any]:
        node, below = self._node, depth + 1
        if isinstance(value, dict):
            items = []
            for key, item in value.items():
                here = (at, (key,))
                items += [node(key, here, below), node(item, here, below)]
            if isinstance(value, defaultdict) and standard.loses_factory(value):
                self._withhold(at, "the factory of a defaultdict is kept only if it is built in")
        else:
            items = list(value)
            if not self._trusted.issuperset(map(type, items)):
                items = [node(item, (at, index), below) for index, item in enumerate(items)]
            if isinstance(value, set | frozenset):
                items.sort(key=pack)  # so that an equal set has equal bytes in another process
        return [collection.name, items, *collection.options(value)]

    def _record(self, layout: Layout, value: object, at: Place, depth: int) -> Any:
        for name in layout.other_attributes(value):
            self._withhold((at, name), _NOT_A_FIELD, "private")
        if type(layout) is ModelLayout:
            outer, self._in_model = self._in_model, True
            try:
                return self._model(layout, value, at, depth)
            finally:
                self._in_model = outer
        fields = self._take_apart(layout, value)
        if type(layout) is PydanticDataclassLayout and layout.serialized:
            fields |= self._own_form(layout, value, fields, set(layout.serialized), at)
        omitted = layout.omitted(fields) if layout.omittable else ()
        nodes = fields
        if not self._trusted.issuperset(map(type, fields.values())):
            nodes = self._sendable(layout, fields, omitted, at, depth)
        number = self._number(layout.lineage)
        # With a field left out of a list, those after it would each move up one place.
        if layout.positional and len(nodes) == len(fields):
            kind = "tuple" if isinstance(value, tuple) else "list"
            return [number, [kind, [*nodes.values()]], *omitted]
        return [number, nodes, *omitted]

    def _take_apart(self, layout: Layout, value: object) -> dict[str, Any]:
        fields = layout.take_apart(value)
        if self._verbatim:
            return fields
        if messages.open_fields(layout.cls):
            return messages.as_persisted(value, fields, self._refs)
        return fields | vars(value) if type(layout) is UsageLayout else fields

    def _sendable(
        self,
        layout: Layout,
        fields: dict[str, Any],
        omitted: Container[str],
        at: Place,
        depth: int,
    ) -> dict[str, Any]:
        """The fields' nodes. It skips a field that is UNSET, or is `omitted` and not encodable."""
        nodes = {}
        for key, item in fields.items():
            if type(item) in self._trusted:
                nodes[key] = item
            elif item is not UNSET:
                try:
                    nodes[key] = self._node(item, (at, key), depth + 1)
                except UnknownType:
                    if key not in omitted:
                        raise
                    self._withhold((at, key), "it cannot be encoded, and arrives as its default")
            elif layout.has_default(key):
                self._withhold((at, key), "it is UNSET, and arrives as its default")
        return nodes

    def _fields(self, fields: dict[str, Any], at: Place, depth: int) -> dict[str, Any]:
        trusted = self._trusted
        return {
            key: item if type(item) in trusted else self._node(item, (at, key), depth + 1)
            for key, item in fields.items()
        }

    def _content(self, value: Any, at: Place, depth: int) -> Any:
        """The one node in an enum's member, or in an instance of some other class."""
        if isinstance(value, Enum):
            return self._node(value.value, at, depth + 1)
        if isinstance(value, _BUILT_IN):
            for name in attributes_of(value):
                self._withhold((at, name), _NOT_A_FIELD, "private")
        for base in type(value).__mro__:
            if base in _UNWRAP:
                return self._node(_UNWRAP[base](value), at, depth)
            if base in standard.COLLECTION_BY_CLASS:
                return self._collection(standard.COLLECTION_BY_CLASS[base], value, at, depth)
            if base in standard.SCALAR_BY_CLASS:
                return self._scalar(standard.SCALAR_BY_CLASS[base], value, at)
        if models.is_secret(type(value)) and not self._in_model:
            raise Unfit("a secret would arrive masked: pass its get_secret_value()", at)
        if models.has_own_schema(type(value)):
            with suppress(Exception):  # its schema may need the arguments in a model's field
                dumped = models.adapter_of(type(value)).dump_python(value, mode="json")
                if models.is_secret(type(value)):
                    self._withhold(at, "a secret is masked: use a str to pass it on")
                return self._node(dumped, at, depth + 1)
        raise UnknownType(cannot_encode(value), at)

    def _model(self, layout: ModelLayout, model: Any, at: Place, depth: int) -> list[Any]:
        held = self._take_apart(layout, model)
        given = model.model_fields_set
        unset = [name for name in held if name not in given]
        head = self._number(layout.lineage)
        self._note_private(model, at)
        for name, info in layout.excluding.items():
            excluded = name in held and models.excludes(info, held[name])
            if excluded and not models.holds_default(info, held.pop(name)):
                self._withhold((at, name), "its model excludes it")
        nodes, own = {}, attempt(at, layout.own_form, model, held)
        for name, item in held.items():
            if name in own:
                continue
            try:
                nodes[name] = (
                    item
                    if type(item) in self._trusted
                    else self._node(item, at if layout.is_root else (at, name), depth + 1)
                )
            except UnknownType:
                own.add(name)
        if own or layout.writes_itself:
            dumped = self._own_form(layout, model, held, own, at)
            if layout.is_root or type(dumped) is not dict:
                return [head, self._node(dumped, at, depth + 1)]
            nodes |= self._fields(dumped, at, depth)
        return [head, nodes["root"] if layout.is_root else nodes, *unset]

    def _own_form(
        self, layout: PydanticLayout, value: Any, held: dict[str, Any], names: set[str], at: Place
    ) -> Any:
        dumped, changed = OwnForm(layout, value, held, names, self._rehearse).dump(at)
        for name in changed:
            self._withhold((at, name), "its model's serializer changes it")
        return dumped

    def _rehearse(self, value: object, at: Place) -> bytes:
        writer = Writer(
            self._refs,
            test_scalars=True,
            in_model=True,
            verbatim=self._verbatim,
            detached=self._detached,
        )
        return writer.document(value, at)

    def _note_private(self, model: Any, at: Place) -> None:
        for name, value in (model.__pydantic_private__ or {}).items():
            declared = model.__private_attributes__.get(name)
            if declared is None or not models.holds_default(declared, value):
                self._withhold((at, name), "a private attribute is not sent", "private")

    def _number(self, lineage: tuple[str, ...]) -> int:
        number = self._classes.setdefault(lineage, len(self._classes))
        if number >= MAX_CLASSES:
            raise Unfit(f"it holds instances of over {MAX_CLASSES} classes: split it")
        return number

    def _withhold(self, at: Place, reason: str, loss: Loss = "withheld") -> None:
        # Half of the room is kept for losses that strict reading must see.
        if len(self._withheld) < (MAX_NOTES // 2 if loss == "private" else MAX_NOTES):
            place = spell(at, general=True)
            self._withheld[place] = Trim(place, loss, reason)
