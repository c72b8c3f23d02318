"""The running system: actors, refs, mailboxes, turns, domains and federations."""
