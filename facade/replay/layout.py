"""Which column plays which role, by its usual names or by the user's word."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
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
_TIMED = ("time", "duration", "deadline")
_USUAL = {
    name + ending: (role, UNITS.get(ending))
    for role, names in _USUAL_NAMES.items()
    for name in names.split()
    for ending in (("", *UNITS) if role in _TIMED else ("",))
}


@dataclass(frozen=True)
class Layout:
    """What the user says about the files."""

    columns: dict[str, str] = field(default_factory=dict)
    """Names by role, such as "time". An empty name leaves the role unfilled."""
    time_unit: Unit | None = None
    time_format: str | None = None
    duration_unit: Unit | None = None
    decimal: Mark | None = None

    def candidates(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each role that can be filled, the names that could fill it."""
        chosen = {role: plain(name) for role, name in self.columns.items()}
        found: dict[str, list[str]] = {}
        for name in filter(plain, names):
            roles = [role for role, wanted in chosen.items() if wanted == plain(name)]
            if not roles and (usual := _USUAL.get(plain(name))) and usual[0] not in chosen:
                roles = [usual[0]]
            for role in roles:
                found.setdefault(role, []).append(name)
        for role in ("proposer", "method"):  # the role's own name wins
            if own := [name for name in found.get(role, ()) if plain(name) == role]:
                found[role] = own
        return found

    def score(self, names: list[str]) -> int:
        return len(self.candidates(names))


def plain(name: str) -> str:
    """`Input Tokens`, `input_tokens` and `inputTokens` are one name."""
    return _plain(name[:MAX_NAME_LENGTH])


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def unit_in(name: str) -> float | None:
    """Seconds in the unit that ends a name, as in `duration_ms`, `tookMs` or `Wait (min)`."""
    if usual := _USUAL.get(plain(name)):
        return usual[1]
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return UNITS.get(words[-1].casefold()) if words else None
