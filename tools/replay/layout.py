"""Which column plays which role, by its usual names or by the user's word."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from unknot.replay.values import UNITS, Mark, Unit

MAX_NAME_LENGTH = 200

_USUAL_NAMES = {
    "time": "timestamp time arrival arrivaltime arrivedat datetime starttime createdat ts",
    "duration": "duration servicetime",
    "input": "inputtokens contexttokens prompttokens requesttokens inputlength"
    " usageinputtokens usageprompttokens",
    "output": "outputtokens generatedtokens completiontokens responsetokens outputlength"
    " usageoutputtokens usagecompletiontokens",
    "proposer": "proposer tenant client caller",
    "method": "method model endpoint",
    "size": "size",
    "deadline": "deadline",
}
_RARER_NAMES = {
    "time": "start started startedat begin starttimestamp starttimeunixnano",
    "end": "end ended endtime endedat finish finished finishtime finishedat completedat"
    " endtimestamp endtimeunixnano",
}
"""These count only where no column has a usual name for the role."""
UNIT_OPTIONS = {"time": "time", "end": "time", "duration": "duration", "deadline": "duration"}
NEEDED = ("time", "end", "duration", "input", "output")
_TOKENS = {"input", "output"}
_KNOWN = {
    name + ending: (role, ending, 0 if name in ("proposer", "method") else rank)
    for rank, table in enumerate((_USUAL_NAMES, _RARER_NAMES), 1)
    for role, names in table.items()
    for name in names.split()
    for ending in (("", *UNITS) if role in UNIT_OPTIONS else ("",))
}
"""Each name's role, unit and rank."""


@dataclass(frozen=True)
class Layout:
    """What the user says about the files."""

    columns: dict[str, str] = field(default_factory=dict)
    """Names by role, such as "time". An empty name leaves the role unfilled."""
    time_unit: Unit | None = None
    time_format: str | None = None
    duration_unit: Unit | None = None
    decimal: Mark | None = None
    where: dict[str, list[str]] = field(default_factory=dict)
    """A row is a task only if each of these fields has one of its values."""
    skip_bad_rows: bool = False
    hints: dict[str, str] = field(default_factory=dict)
    """Names by role, from the tool that wrote the file. They fill what nothing else does."""
    tool_unit: Unit | None = None  # of that tool's durations

    def unit(self, role: str, name: str) -> float | None:
        """Seconds in the unit of a column's bare numbers, or None if nothing states it."""
        if UNIT_OPTIONS.get(role) == "time":
            return UNITS.get(self.time_unit or "") or _unit_in(name)
        unit = self.duration_unit or (self.tool_unit if role == "duration" else None)
        return _unit_in(name) or UNITS.get(unit or "")

    def candidates(self, names: Collection[str]) -> dict[str, list[str]]:
        """For each role that can be filled, the names that could fill it."""
        found = {role: matches(wanted, names) for role, wanted in self.columns.items()}
        taken = {name for chosen in found.values() for name in chosen}
        ranked: dict[str, list[tuple[int, str]]] = {}
        for name in names:
            if name not in taken and (guess := _guess(name)) and guess[0] not in self.columns:
                ranked.setdefault(guess[0], []).append((guess[1], name))
        for role, each in ranked.items():
            best = min(each)[0]
            found[role] = [name for rank, name in each if rank == best]
        for role, hint in self.hints.items():
            found.setdefault(role, matches(hint, names))
        found = {role: each for role, each in found.items() if each}
        if self.columns.get("end"):
            found.pop("duration", None)
        elif "duration" in found or ("end" not in self.hints and found.keys() >= _TOKENS):
            found.pop("end", None)
        if "end" in found and "time" in ranked:  # a log line's own time may not be the start
            found["time"] = [name for _, name in ranked["time"]]
        return found

    def score(self, names: list[str]) -> int:
        """How much these look like the names of a task's columns."""
        return len(self.for_tool(names).candidates(names))

    def is_task(self, names: list[str]) -> bool:
        """Whether they hold an arrival and a service time."""
        roles = self.for_tool(names).candidates(names).keys()
        return "time" in roles and ("duration" in roles or "end" in roles or roles >= _TOKENS)

    def for_tool(self, names: Iterable[str]) -> "Layout":
        """With what is known of the tool that writes these columns. The user's word still wins."""
        present = set(map(plain, names))
        for marks, tool in _TOOLS:
            if marks <= present:
                where = {key: tool.where[key] for key in tool.where if not matches(key, self.where)}
                own = replace(self, columns=tool.columns | self.columns, where=where | self.where)
                return replace(own, hints=tool.hints, tool_unit=tool.tool_unit)
        return self


_JMETER = Layout(hints={"duration": "elapsed", "method": "label"}, tool_unit="ms")
_K6_JSON = Layout(
    hints={"duration": "data.value", "method": "data.tags.name"},
    tool_unit="ms",
    where={"type": ["Point"], "metric": ["http_req_duration"]},
)
_K6_CSV = Layout(
    hints={"duration": "metric_value", "method": "name"},
    tool_unit="ms",
    where={"metric_name": ["http_req_duration"]},
)
_SPANS = Layout(hints={"method": "name"})
_CONSOLE_SPANS = Layout(hints={"method": "name", "end": "end_time"})
_JAEGER = Layout(hints={"method": "operationName"}, tool_unit="us")
_ENVOY = Layout(tool_unit="ms")
_TRAEFIK = Layout(columns={"time": "StartUTC"}, tool_unit="ns")  # its `time` is that of the end
_TOOLS = [
    ({"timestamp", "elapsed", "label"}, _JMETER),
    ({"timestamp", "elapsed", "responsecode"}, _JMETER),
    ({"type", "metric", "datatype"}, _K6_JSON),
    ({"type", "metric", "datavalue"}, _K6_JSON),
    ({"metricname", "timestamp", "metricvalue"}, _K6_CSV),
    ({"operationname", "starttime", "duration", "spanid"}, _JAEGER),
    ({"name", "starttime", "endtime", "contextspanid"}, _CONSOLE_SPANS),
    ({"name", "starttime", "endtime"}, _SPANS),
    ({"name", "starttimeunixnano", "endtimeunixnano"}, _SPANS),
    ({"starttime", "duration", "responseflags"}, _ENVOY),
    ({"startutc", "duration", "downstreamstatus"}, _TRAEFIK),
]
"""Each is told by the names in its first row."""


def matches(wanted: str, names: Iterable[str]) -> list[str]:
    """The columns of that name or, if there are none, the nested fields whose path ends in it."""
    if not (key := plain(wanted)):
        return []
    if whole := [name for name in names if plain(name) == key]:
        return whole
    parts = wanted.count(".") + 1
    return [name for name in names if plain(".".join(name.split(".")[-parts:])) == key]


def _guess(name: str) -> tuple[str, int] | None:
    """The role that a name suggests, and its rank among such names. The lowest wins."""
    if known := _KNOWN.get(plain(name)):
        return known[0], known[2]
    # An optional role is not guessed from a nested field: `http.method` is no handler's name.
    known = _KNOWN.get(plain(name.rpartition(".")[2]))
    return (known[0], 2 + name.count(".")) if known and known[0] in NEEDED else None


def plain(name: str) -> str:
    """A column's name with no case or separators: `Input Tokens` and `input_tokens` are one."""
    return _plain(name[:MAX_NAME_LENGTH])


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def _unit_in(name: str) -> float | None:
    """Seconds in the unit that ends a name, as in `duration_ms`, `tookMs` or `Wait (min)`."""
    if (known := _KNOWN.get(plain(name))) and len(known[1]) > 1:  # `durations` names no unit
        return UNITS[known[1]]
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return UNITS.get(words[-1].casefold()) if words else None
