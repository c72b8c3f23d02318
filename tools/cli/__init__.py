"""The command line. Each command has a module; `output` holds what they share."""

import re
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError

from unknot.cli.dashboard import dashboard
from unknot.cli.demo import demo
from unknot.cli.explore import explore
from unknot.cli.operate import abort, cancel, drain, ps, resend
from unknot.cli.output import BadInput
from unknot.cli.replay import replay
from unknot.cli.serve import serve
from unknot.cli.store import store

_LOGIN_IN_URL = re.compile(r"(?<=://)(?!user:password@host\b)\S*@")

app = App(
    name="unknot",
    help="Actors across trust domains, with deadlocks broken.",
    version=lambda: f"unknot {version('unknot')}",
    result_action="return_value",
)
app.command(demo)
app.command(explore)
app.command(replay)
app.command(serve)
app.command(dashboard)
app.command(ps)
app.command(abort)
app.command(drain)
app.command(resend)
app.command(cancel)
app.command(store)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Bad input gets one line on stderr, and exit status 2."""
    try:
        app(arguments, print_error=False, exit_on_error=False)
    except (CycloptsError, BadInput) as error:
        # The line may quote an argument, and so the password in a URL that was misplaced.
        print("unknot:", *_LOGIN_IN_URL.sub("***@", str(error)).split(), file=sys.stderr)
        sys.exit(2)
