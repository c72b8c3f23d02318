"""The released commits, which `make test` installs beside the environment's own code."""

import os
import sys
from pathlib import Path

import pytest


def environment_of(commit):
    """For a process that imports that commit's unknot. Without the commit, the test is skipped."""
    lib = Path(sys.prefix, "releases", commit, "lib")
    if not (lib / "unknot").is_dir():
        missing = f"commit {commit} is not installed: run `make released` in a full clone"
        (pytest.fail if os.environ.get("UNKNOT_NO_SKIPS") else pytest.skip)(missing)
    return os.environ | {"PYTHONPATH": str(lib)}
