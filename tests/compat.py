"""The programs in the released commits' docs, on this code. `make compat` runs this file.

A program that is word for word in today's docs, or in two releases, is not run again.
"""

import pytest

from tests import test_docs
from tests.releases import RELEASES, source_of


def released_blocks():
    seen = {block.values for block in test_docs.BLOCKS}
    for commit in RELEASES:
        source = source_of(commit)
        for page in [source / "README.md", *sorted((source / "docs").glob("*.md"))]:
            for number, block in enumerate(test_docs.BLOCK.finditer(test_docs.read(page)), start=1):
                if block.groups() not in seen:
                    seen.add(block.groups())
                    yield pytest.param(*block.groups(), id=f"{commit}-{page.name}-{number}")


@pytest.mark.parametrize(("code", "output"), list(released_blocks()))
def test_block_runs(code, output, tmp_path):
    test_docs.test_block_runs(code, output, tmp_path)
