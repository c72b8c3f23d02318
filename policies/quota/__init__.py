"""A provider's limits, shared fairly: the ledger of a window, the fair queue, and the decisions."""
