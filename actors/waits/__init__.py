"""A domain's own waits, and the detector that watches them."""
