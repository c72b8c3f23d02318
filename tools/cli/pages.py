"""What the commands that write or serve the dashboard share."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unknot.cli.output import BadInput, console
from unknot.journal.writer import private

if TYPE_CHECKING:
    from unknot.dashboard.view import Recording

HtmlOption = Annotated[
    Path | None, Parameter(help="Write the dashboard to this file, as one self-contained page.")
]

_PAGE_BEGINS = re.compile(rb"<!doctype html>\s*<html.*<title>unknot</title>", re.DOTALL)


def require_dashboard() -> None:
    """Raise `BadInput` unless the dashboard's extra is installed."""
    try:
        import_module("unknot.dashboard")
    except ModuleNotFoundError as error:
        raise BadInput(str(error)) from None


@contextmanager
def listening() -> Iterator[None]:
    """Turn an error in starting a server, which names the port and the fix, into `BadInput`."""
    try:
        yield
    except OSError as error:
        raise BadInput(error.strerror) from None
    except ValueError as error:
        raise BadInput(str(error)) from None


def check_html(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise now, before the long work, if the page could not be written. It changes no file.

    Only an earlier page may be replaced: `--html *.jsonl` names an input by mistake.
    """
    require_dashboard()
    try:
        existed = os.path.lexists(path)
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise BadInput(f"--html would overwrite the input {path}: name another file")
        if (head := first_bytes(path)) and not _PAGE_BEGINS.match(head):
            raise BadInput(
                f"--html would overwrite {path}, which is not a page that unknot wrote: "
                "name the page to write straight after --html, as in `--html page.html`"
            )
        open(path, "ab", opener=private).close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from None


def first_bytes(path: Path) -> bytes:
    """The start of a file, which tells its kind. Empty if it is missing, a pipe or a device."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1024)


def write_html(path: Path, recording: "Recording") -> None:
    """Write a recording as a page that needs no server."""
    from unknot.dashboard.page import render

    page = render(recording)
    try:
        with open(path, "wb", opener=private) as file:  # it may show all that a journal holds
            file.write(page)
    except OSError as error:
        raise _unwritable(path, error) from None
    console(stderr=True).print(f"unknot: wrote {path}", soft_wrap=True)


def _unwritable(path: Path, error: OSError) -> BadInput:
    return BadInput(f"--html cannot write {path}: {error.strerror}")
