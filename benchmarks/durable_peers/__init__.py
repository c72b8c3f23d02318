"""A durable counter in each framework. Every commit is synced before its reply.

Each module has `NAME`, and `counters(path)`: an async context manager that yields a function which
adds 1 to a key's total and returns the new total.
"""
