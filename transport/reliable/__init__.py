"""Delivery once and in order, or a named failure, over any wire that loses packets."""
