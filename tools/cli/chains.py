"""The text of `unknot ps --chains` and `--chain`."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import Group
from rich.text import Text

from unknot.cli.output import line, plain
from unknot.journal.phrases import duration
from unknot.journal.timelines import WAITS, Bar, Chains, Timeline

_WIDTH = 30
_MAX_INDENT = 12
_LEGEND = "# running   . queued   ~ waiting   = its callee's end is not recorded"
_ENDINGS = {"done": "", "open": "still open", "lost": "open when its journal ended"}


def listing(report: Chains) -> Group:
    """Two lines for each chain."""
    return Group(*map(line, _listed(report)), Text(plain(report.note), "dim"))


def drawing(report: Chains) -> Group:
    """Each chain with a line for each of its bars."""
    return Group(*map(line, _drawn(report)), Text(plain(report.note), "dim"))


def _listed(report: Chains) -> Iterator[str]:
    for chain in report.chains:
        yield _title(chain)
        yield f"  {chain.chain_id}  {chain.summary}".rstrip()
    yield "" if report.chains else "No chain has been slow or has failed."


def _drawn(report: Chains) -> Iterator[str]:
    for chain in report.chains:
        yield _title(chain)
        yield f"chain id  {chain.chain_id}"
        yield from (f"run id    {run}" for run in chain.runs)
        yield from [f"longest   {chain.summary}"] if chain.summary else ()
        yield ""
        yield f"{'':{_WIDTH + 2}} {'at':>8} {'queued':>8} {'took':>8}"
        yield from (_row(bar, chain.seconds or 1.0) for bar in chain.bars)
        yield _LEGEND
        yield from chain.notes
        yield ""


def _title(chain: Timeline) -> str:
    began = datetime.fromtimestamp(chain.unix_time).astimezone()
    error = chain.bars[0].error or (chain.error and f"{chain.error} inside")
    facts = [duration(chain.seconds), "still open" * chain.is_open, error]
    return f"{began:%Y-%m-%d %H:%M:%S}  {chain.name}  {', '.join(filter(None, facts))}"


def _row(bar: Bar, seconds: float) -> str:
    def column(time: float) -> int:
        return round(_WIDTH * time / seconds)

    first = min(column(bar.sent), _WIDTH - 1)
    last = max(column(bar.ended), first + 1)
    if bar.started is None:
        fill = "~" if bar.kind in WAITS else "=" if bar.is_away else "."
        queued, drawn = "", fill * (last - first)
    else:
        waited = bar.started - bar.sent
        queued = duration(waited) if waited >= 0.001 else ""
        drawn = ("." * min(column(bar.started) - first, last - first - 1)).ljust(last - first, "#")
    facts = [
        "" if bar.kind in ("call", "outside") else bar.kind,
        f"on {bar.node}" if "~" in bar.node and not bar.is_away else "",
        bar.error or _ENDINGS.get(bar.ending, bar.ending),
        "from the store" * bar.is_replayed,
        *(f"resumed at {duration(at)}" for at in bar.resumed[-3:]),
    ]
    said = ", ".join(filter(None, facts))
    times = f"{duration(bar.sent):>8} {queued:>8} {duration(bar.ended - bar.sent):>8}"
    name = "  " * min(bar.depth, _MAX_INDENT) + bar.name
    return f"|{' ' * first + drawn:{_WIDTH}}| {times}  {name}" + (f" ({said})" if said else "")
