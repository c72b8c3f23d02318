"""Addresses, messages and the links that carry them between domains."""
