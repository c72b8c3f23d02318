"""A resumable run in each framework. Every step is synced before the next begins.

Each module has `NAME`, and the async context manager `runs`, which takes a store's path or URL. It
yields `run(key, steps)`, which takes that many steps and returns the total length of their results.
"""

import random

PAGE = random.Random(0).randbytes(500).hex()
"""What each step returns: 1 kB."""
