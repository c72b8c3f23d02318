"""`unknot store` on PostgreSQL: a store is copied in, listed there, and backed up."""

import json
import shutil

from tests.actors.durable.test_owner import VERSION_1
from unknot.cli import main


def test_a_store_lists_the_same_after_a_copy_in_and_out(postgres_server, tmp_path, capsys):
    def run(store, *arguments):
        main(["store", str(store), *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    first, backup = shutil.copy(VERSION_1, tmp_path / "shop.db"), tmp_path / "backup.db"
    url = postgres_server.url(postgres_server.empty_database())
    run(first, "copy", url)
    copied = run(url, "copy", backup)
    assert (copied["actors"], copied["keys"]) == (1, 1)
    (ann,) = run(first, "list")["actors"]
    assert run(url, "list")["actors"] == run(backup, "list")["actors"] == [ann]
