"""What holds an app's data is private to its owner when it is new, and keeps its mode later."""

import os
import sys

import pytest

import unknot
from unknot.cli.dashboard import dashboard
from unknot.cli.store import store
from unknot.journal import Journal


@pytest.fixture
def folder(tmp_path):
    usual = os.umask(0)
    yield tmp_path
    os.umask(usual)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}


async def record(folder):
    async with (
        unknot.Federation(store=folder / "shop.db") as federation,
        Journal(federation, folder / "app.jsonl"),
    ):
        await federation.domain("shop")
        return modes(folder)


@pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX permissions")
def test_new_files_are_private_and_old_ones_keep_their_mode(folder):
    live = ["shop.db", "shop.db-wal", "shop.db-shm", "app.jsonl"]
    assert unknot.run(record, folder) == dict.fromkeys(live, 0o600)
    (folder / "link.db").symlink_to("copy.db")
    store(str(folder / "shop.db"), "copy", str(folder / "link.db"))
    (folder / "link.db").unlink()
    dashboard(folder / "app.jsonl", html=folder / "page.html")
    assert modes(folder) == dict.fromkeys(["shop.db", "copy.db", "app.jsonl", "page.html"], 0o600)

    for path in folder.iterdir():
        path.chmod(0o640)
    dashboard(folder / "app.jsonl", html=folder / "page.html")
    assert unknot.run(record, folder) == dict.fromkeys([*live, "copy.db", "page.html"], 0o640)
