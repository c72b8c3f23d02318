"""Deciding which delegated tasks can be promised, and keeping the promises."""
