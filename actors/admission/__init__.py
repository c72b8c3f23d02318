"""The admission actor, the executors that it guards, and the proposer's side."""
