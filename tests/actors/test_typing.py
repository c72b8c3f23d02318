"""mypy sees through refs."""

import re
import subprocess
import sys

PROGRAM = """\
from collections.abc import AsyncIterator
from typing import Protocol, assert_type
from unknot import SLA, Actor, Domain, delegate, group, once, retrying, tell

class Drafts(Protocol):
    async def draft(self, goal: str) -> int: ...

class Writer(Actor):
    async def draft(self, goal: str) -> int:
        self.compensate(self.ref(Drafts, "a/b").draft, 1)  # arg-type
        return 1

    async def words(self) -> AsyncIterator[str]:
        yield ""

async def main(domain: Domain) -> None:
    writer = await domain.spawn(Writer, "writer")
    drafts = domain.ref(Drafts, "a/writer")
    assert_type(await writer.draft("x"), int)
    assert_type(await drafts.draft("x"), int)
    assert_type([word async for word in writer.words()], list[str])
    await tell(drafts.draft, goal="x")
    await writer.draft(1)  # arg-type
    await drafts.draft(1)  # arg-type
    await tell(writer.draft, 1)  # arg-type
    await tell(drafts.draft)  # call-arg
    writers, sla = group([writer, writer]), SLA(60, first_item=2)
    assert_type(await delegate(writers.draft, sla)("x"), int)
    assert_type([word async for word in delegate(writers.words, sla)()], list[str])
    delegate(writer.words, sla)(1)  # call-arg
    await writers.draft(1)  # arg-type
    assert_type(await once(retrying(delegate(writer.draft, sla)), key="k")("x"), int)
    assert_type(await delegate(retrying(once(writer.draft, key="k")), sla)(goal="x"), int)
    assert_type(await retrying(delegate(writers.draft, sla, key="k"))("x"), int)
    await retrying(once(delegate(writer.draft, sla), key="k"))(1)  # arg-type
    await delegate(once(retrying(writer.draft), key="k"), sla)()  # call-arg
    await writer.missing()  # attr-defined
"""


def test_mypy_infers_replies_and_rejects_wrong_arguments(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "app.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "#" in line]
    assert re.findall(r"app.py:(\d+): error: .*\[(.+)\]", output) == expected, output
