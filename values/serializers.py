"""The fields that a pydantic model or dataclass writes in a form of its own.

Its validators may expect that form, and its serializers may hide something on purpose. So these
fields go as the model writes them, and a field goes as it is only if that shows nothing more.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

from unknot.values import models
from unknot.values.context import Place, Unfit, UnknownType, attempt
from unknot.values.layouts import PydanticLayout

_REMEDY: Final = (
    "Put plain data, a dataclass or a model there, or annotate the field with a serializer"
)


class OwnForm:
    """Finds the form in which some of a model's fields are sent.

    `held` is the model's fields, `names` those in question, and `write` the writer's dry run.
    """

    def __init__(
        self,
        layout: PydanticLayout,
        model: Any,
        held: dict[str, Any],
        names: set[str],
        write: Callable[[object, Place], bytes],
    ) -> None:
        self._layout = layout
        self._model = model
        self._held = held
        self._names = sorted(names)
        self._write = write
        self._whole = layout.is_root or layout.writes_itself

    def dump(self, at: Place) -> tuple[Any, list[str]]:
        """The form that loses the least, and the fields that it changes."""
        where = (at, self._names[0]) if len(self._names) == 1 and not self._whole else at
        options: dict[str, Any] = {"by_alias": False, "round_trip": True}
        if not self._whole:
            options["include"] = set(self._names)
        forms, failures = [], []
        for mode in ("json", "python"):
            try:
                dumped = attempt(
                    where, partial(self._layout.dump, mode=mode, **options), self._model
                )
                self._write(dumped, at)
            except Unfit as error:
                failures.append(error)
                continue
            again = self._read_back(dumped)
            forms.append((dumped, self._changed(again)))
            if forms[-1][1] and type(dumped) is dict and not self._layout.is_root:
                shown = [name for name in forms[-1][1] if self._is_shown(name, dumped, again)]
                mixed = dumped | {name: self._held[name] for name in shown}
                forms.append((mixed, self._changed(self._read_back(mixed))))
            if not forms[-1][1]:
                break
        if not forms:
            raise type(failures[0])(f"{failures[0]}. {_REMEDY}")
        return min(forms, key=lambda form: len(form[1]))

    def _read_back(self, dumped: Any) -> dict[str, Any]:
        with suppress(Exception):
            given = dumped if self._whole else self._held | dumped
            return self._layout.take_apart(self._layout.make(given, ()))
        return {}

    def _changed(self, again: dict[str, Any]) -> list[str]:
        return [name for name in self._names if not self._is_same(name, again)]

    def _is_same(self, name: str, again: dict[str, Any]) -> bool:
        if name not in again:
            return False
        old, new = self._held[name], again[name]
        try:
            return self._write(old, None) == self._write(new, None) and bool(old == new)
        except UnknownType:  # an array, say, whose `==` gives no plain answer
            return (old == new) is not False

    def _is_shown(self, name: str, dumped: dict[str, Any], again: dict[str, Any]) -> bool:
        """Whether the form lost only what any dump loses, such as a zone or a subclass."""
        with suppress(Exception):
            old, new = self._held[name], again[name]
            self._write(old, None)
            annotation = self._layout.infos[name].annotation
            return name in dumped and (old == new or models.dump_alike(annotation, old, new))
        return False
