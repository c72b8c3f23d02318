"""Calls, mailboxes and the scheduler. The kernel imports nothing else from `actors/`."""
