"""Whole domains: how their parts are put together, started and shut down."""
