"""The limit: no actor and no thread. Each pass of the loop ends in one synced commit."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import asynccontextmanager, closing

NAME = "a bare synced commit"


@asynccontextmanager
async def counters(path):
    totals, waiting, loop = Counter(), [], asyncio.get_running_loop()

    def commit():
        with db:
            db.executemany("REPLACE INTO totals VALUES (?, ?)", [row for row, _ in waiting])
        for (_, total), reply in waiting:
            reply.set_result(total)
        waiting.clear()

    def add(key):
        if not waiting:
            loop.call_soon(commit)
        totals[key] += 1
        waiting.append(((key, totals[key]), reply := loop.create_future()))
        return reply

    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("CREATE TABLE totals (key TEXT PRIMARY KEY, total INTEGER) WITHOUT ROWID")
        yield add
