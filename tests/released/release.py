"""The last release, which `make test` installs from the history into a folder of its own.

run_released("-c", "import unknot")        # a Python in which `unknot` is that release
await start_released(children, url, "beta")  # a domain of its tests/transport/app.py
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = Path(sys.prefix) / "released"
SOURCE = RELEASE / "source"


def released_environment():
    if not (RELEASE / "lib/unknot").is_dir():
        missing = "the last release is not installed: run `make released` in a full clone"
        if os.environ.get("UNKNOT_NO_SKIPS"):
            pytest.fail(missing, pytrace=False)
        pytest.skip(missing)
    return os.environ | {"PYTHONPATH": str(RELEASE / "lib")}


def run_released(*arguments, **settings):
    """Returns the `Popen` of a Python in which `unknot` is the last release."""
    settings = {"cwd": SOURCE, "text": True, **settings}
    return subprocess.Popen([sys.executable, *arguments], env=released_environment(), **settings)


async def start_released(children, url, name, **settings):
    """`children` is an exit stack, which ends the process."""
    process = run_released(
        "-m",
        "tests.transport.nats.child",
        json.dumps([url, name, settings]),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    children.enter_context(process)
    children.callback(process.kill)
    assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
    return process
