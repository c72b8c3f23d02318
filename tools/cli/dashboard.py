"""`unknot dashboard`."""

import shutil
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unknot.cli.output import BadInput, console, progress
from unknot.cli.pages import HtmlOption, check_html, listening, require_dashboard, write_html
from unknot.cli.time_range import TimeRange
from unknot.journal.reader import JournalError

if TYPE_CHECKING:
    from unknot.dashboard.view import Recording


def dashboard(
    *journals: Annotated[Path, Parameter(negative=())],
    html: HtmlOption = None,
    port: int = 0,
    browser: bool = True,
    since: str | None = None,
    until: str | None = None,
    chain: str = "",
) -> None:
    """Show journals in a browser, on one timeline. Serves on loopback until Ctrl-C.

    Args:
        journals: Files that `Journal` or `unknot serve --journal` wrote, one for each process.
        port: 0 takes any that is free.
        browser: Open the page in a browser.
        since: Begin at this time: 14:05, 2026-03-01T14:05+01:00, or how far into the journals,
            as in 90s, 10m or 2h. A time with no zone is local.
        until: End at this time, written in the same way.
        chain: Draw only the chain that has this chain, call or run id, however old it is.
    """
    if not journals:
        raise BadInput("name a journal, as in `unknot dashboard app.jsonl`")
    for path in journals:
        try:
            path.stat()
        except OSError as error:
            raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    window = TimeRange(since, until)
    if html is None:
        _serve(journals, window, chain, port, browser)
        return
    if port:
        raise BadInput("--html writes a file and serves nothing: drop it, or drop --port")
    check_html(html, journals)
    write_html(html, _read(journals, window, chain))


def _read(journals: tuple[Path, ...], window: TimeRange, chain: str) -> "Recording":
    from unknot.dashboard.journals import merge

    try:
        with progress() as bar, TemporaryDirectory() as folder:
            bar.add_task("Reading", total=None)
            paths = [_as_file(path, Path(folder, str(n))) for n, path in enumerate(journals)]
            recording = merge(paths, window, chain)
    except JournalError as error:
        raise BadInput(str(error)) from None
    if chain and (found := recording.runs[0].chains) is not None and not found.chains:
        raise BadInput(
            f"no recorded chain has the id {chain!r}: only slow and failed ones are kept"
        )
    return recording


def _as_file(path: Path, folder: Path) -> Path:
    """A journal is read twice, so a pipe such as `<(zcat app.jsonl.gz)` is saved first."""
    if not path.is_fifo():
        return path
    folder.mkdir()
    with path.open("rb") as pipe, (folder / path.name).open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return folder / path.name


def _serve(
    journals: tuple[Path, ...], window: TimeRange, chain: str, port: int, browser: bool
) -> None:
    require_dashboard()
    from unknot.dashboard.page import render
    from unknot.dashboard.server import Server

    with listening():
        server = Server(lambda: page, port=port)  # a port in use is said before the reading
    try:
        page: bytes = render(_read(journals, window, chain))
        server.start()
        with suppress(KeyboardInterrupt):
            console(stderr=True).print(f"unknot: serving {server.url} until Ctrl-C", soft_wrap=True)
            if browser:
                webbrowser.open(server.url)
            while True:
                time.sleep(3600)
    finally:
        server.stop()
