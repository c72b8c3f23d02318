"""One worker process's share of the campaign."""

import logging
from collections import Counter
from contextlib import nullcontext

from tests.campaign.checker import Violation
from tests.campaign.mutations import MUTATIONS
from tests.campaign.trial import run_trial


def run_batch(seeds, without):
    logging.getLogger("unknot").setLevel(logging.CRITICAL)
    totals, violations = Counter(), []
    with MUTATIONS[without]() if without else nullcontext():
        for seed in seeds:
            try:
                totals.update(run_trial(seed))
            except Exception as error:
                violations.append(
                    (seed, str(error) if isinstance(error, Violation) else repr(error))
                )
    return totals, violations
