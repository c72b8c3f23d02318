"""`--where FIELD=VALUE`: which rows of a file are tasks."""

from unknot.replay.layout import matches, plain
from unknot.replay.rows import Row

_EXAMPLES = 8


class Where:
    """A filter on rows.

    Fields are named as columns are, and letter case makes no difference to a value.
    """

    def __init__(self, wanted: dict[str, list[str]]) -> None:
        spellings: dict[str, str] = {}
        self._wanted: dict[str, list[str]] = {}
        for field, values in wanted.items():
            either = self._wanted.setdefault(spellings.setdefault(plain(field), field), [])
            either += (value.strip().casefold() for value in values)
        self._seen: dict[str, dict[str, None]] = {field: {} for field in self._wanted}
        self._first_names: list[str] = []

    def keeps(self, row: Row) -> bool:
        self._first_names = self._first_names or list(row)
        met = [self._has(row, field, values) for field, values in self._wanted.items()]
        return all(met)

    def explain_none(self) -> str:
        for field, seen in self._seen.items():
            if not seen:
                names = ", ".join(map(repr, self._first_names))[:300]
                return f"no row has a field {field!r} for --where. The first has {names}"
        each = (
            f"{field!r} must be {' or '.join(map(repr, self._wanted[field]))}, and has values "
            f"such as {', '.join(map(repr, seen))}"
            for field, seen in self._seen.items()
        )
        return f"no row passes --where: {'; '.join(each)}"

    def _has(self, row: Row, field: str, values: list[str]) -> bool:
        cells = [row[field]] if field in row else [row[name] for name in matches(field, row)]
        if cells and len(self._seen[field]) < _EXAMPLES:
            self._seen[field][cells[0][:40]] = None
        return any(cell.casefold() in values for cell in cells)
