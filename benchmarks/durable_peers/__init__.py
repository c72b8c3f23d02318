"""Durable work in each framework. Every commit is synced before its reply.

Each module has `NAME`, and some of these async context managers, which take a store's path or URL:

- `counters` yields a function which adds 1 to a key's total and returns the new total.
- `carts` does the same in a state that also has a nested record and a list of the last ten items.
- `chats` yields `say(key, count, reads)`. It reads the key's whole history if `reads`, appends
  `count` pydantic-ai messages, and returns how many the history has.
"""
