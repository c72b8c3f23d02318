"""Where the public Azure traces are. docs/admission-figures.md says how to get them."""

import os
from pathlib import Path

import pytest

_NAMED = os.environ.get("UNKNOT_TRACES")
TRACES = Path(_NAMED or Path(__file__).parents[3] / "shared" / "traces").expanduser().resolve()

# A folder that was named and is wrong fails the tests, and does not skip them.
needs_traces = pytest.mark.skipif(
    not (_NAMED or TRACES.is_dir()), reason="set UNKNOT_TRACES to the folder of the Azure traces"
)
