"""Logs the tracebacks of failures that no caller sees whole, at a limited rate.

It owns the counts for the current period. A handler that fails over and over can neither flood the
log nor hide another handler's failure.
"""

import traceback
from collections import Counter
from typing import Final

from unknot.core.log import log

PERIOD_SECONDS: Final = 10.0
MAX_ALIKE: Final = 10
"""How many failures of one method, with one class of exception, are logged in a period."""
MAX_IN_ALL: Final = 100


class FailureLog:
    def __init__(self) -> None:
        self._period_ends = float("-inf")
        self._logged: Counter[tuple[str, type]] = Counter()
        self._skipped = 0

    def record(
        self, now: float, level: int, method: str, what: str, error: BaseException | None
    ) -> None:
        if now >= self._period_ends:
            self._period_ends = now + PERIOD_SECONDS
            self._logged.clear()
        alike = (method, type(error))
        if self._logged[alike] >= MAX_ALIKE or self._logged.total() >= MAX_IN_ALL:
            self._skipped += 1
            return
        self._logged[alike] += 1
        skipped, self._skipped = self._skipped, 0
        # A lone surrogate, as in a file's name, would make a UTF-8 log drop the whole record.
        text = "".join(traceback.format_exception(error)) if error else ""
        safe = text.encode(errors="backslashreplace").decode()
        log.log(
            level,
            "%s%s%s",
            what,
            f" ({skipped:,} earlier failures were not logged)" if skipped else "",
            "" if safe == text else f"\n{safe}",
            exc_info=error if safe == text else None,
        )
