import pytest

from benchmarks.quota_figures import (
    SlidingWindow,
    TokenBucket,
    azure_pair,
    figures,
    with_quota,
    with_retries,
)
from tests.support.traces import TRACES, needs_traces

pytestmark = needs_traces


@pytest.mark.parametrize(("provider", "deadlines"), [(SlidingWindow, True), (TokenBucket, False)])
def test_a_quota_on_the_azure_pair_where_retries_are_refused(provider, deadlines):
    row = figures(azure_pair(TRACES, 6), with_quota, provider, has_deadlines=deadlines)
    assert row["429s"] == 0
    assert row["used"] >= 0.9
    assert row["small p99"] <= 6
    assert row["missed"] <= 0.01
    assert figures(azure_pair(TRACES, 6), with_retries, provider, has_deadlines=True)["429s"]
