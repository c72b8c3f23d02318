"""`unknot dashboard`."""

import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unknot.cli.output import BadInput, console, progress
from unknot.cli.pages import HtmlOption, check_html, listening, require_dashboard, write_html
from unknot.journal.reader import JournalError

if TYPE_CHECKING:
    from unknot.dashboard.view import Recording


def dashboard(
    *journals: Annotated[Path, Parameter(negative=())],
    html: HtmlOption = None,
    port: int = 0,
    browser: bool = True,
) -> None:
    """Show journals in a browser, on one timeline. Serves on loopback until Ctrl-C.

    Args:
        journals: Files that `Journal` or `unknot serve --journal` wrote, one for each process.
        port: 0 takes any that is free.
        browser: Open the page in a browser.
    """
    if not journals:
        raise BadInput("name a journal, as in `unknot dashboard app.jsonl`")
    if html is None:
        _serve(journals, port, browser)
        return
    if port:
        raise BadInput("--html writes a file and serves nothing: drop it, or drop --port")
    check_html(html, journals)
    write_html(html, _read(journals))


def _read(journals: tuple[Path, ...]) -> "Recording":
    from unknot.dashboard.journals import merge

    try:
        with progress() as bar:
            bar.add_task("Reading", total=None)
            return merge(journals)
    except JournalError as error:
        raise BadInput(str(error)) from None


def _serve(journals: tuple[Path, ...], port: int, browser: bool) -> None:
    require_dashboard()
    from unknot.dashboard.page import render
    from unknot.dashboard.server import Server

    with listening():
        server = Server(lambda: page, port=port)  # a port in use is said before the reading
    try:
        page: bytes = render(_read(journals))
        server.start()
        with suppress(KeyboardInterrupt):
            console(stderr=True).print(f"unknot: serving {server.url} until Ctrl-C", soft_wrap=True)
            if browser:
                webbrowser.open(server.url)
            while True:
                time.sleep(3600)
    finally:
        server.stop()
