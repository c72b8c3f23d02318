"""One worker process's share of the campaign."""

import logging
from collections import Counter
from contextlib import nullcontext

from tests.campaign import mutations, nodes, trial
from tests.deploys import campaign as standby_trial
from tests.deploys import mutations as standby_mutations
from tests.durable_campaign import mutations as durable_mutations
from tests.durable_campaign import trial as durable_trial
from tests.durable_campaign.runs import mutations as runs_mutations
from tests.durable_campaign.runs import trial as runs_trial

CAMPAIGNS = {
    "deadlocks": (trial.run_trial, mutations.MUTATIONS),
    "durable": (durable_trial.run_trial, durable_mutations.MUTATIONS),
    "runs": (runs_trial.run_trial, runs_mutations.MUTATIONS),
    "standbys": (standby_trial.run_trial, standby_mutations.MUTATIONS),
    "nodes": (nodes.run_trial, nodes.MUTATIONS),
}
SHARES = {"standbys": 0.02, "nodes": 0.004}
"""Of `--seeds`, when all campaigns run. One seed with standbys takes as long as dozens without."""


def run_batch(seeds, campaign, without):
    run_trial, safeguards = CAMPAIGNS[campaign]
    logging.getLogger("unknot").setLevel(logging.CRITICAL)
    totals, violations = Counter(), []
    with safeguards[without]() if without else nullcontext():
        for seed in seeds:
            try:
                totals.update(run_trial(seed))
            except Exception as error:
                violations.append((seed, str(error) if hasattr(error, "promise") else repr(error)))
    return totals, violations
