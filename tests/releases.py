"""The released commits, which `make test` installs beside the environment's own code."""

import os
import sys
from pathlib import Path

import pytest

RELEASES = ("322d952", "7639512")


def environment_of(commit):
    """For a process that imports that commit's unknot. Without the commit, the test is skipped."""
    return os.environ | {"PYTHONPATH": str(_installed(commit) / "lib")}


def source_of(commit):
    return _installed(commit) / "source"


def _installed(commit):
    folder = Path(sys.prefix, "releases", commit)
    if not (folder / "lib/unknot").is_dir():
        missing = f"commit {commit} is not installed: run `make released` in a full clone"
        (pytest.fail if os.environ.get("UNKNOT_NO_SKIPS") else pytest.skip)(missing)
    return folder
