"""Each Python block in the README and docs is a whole program, and runs.

A ```text block straight after one is exactly what it prints.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import unknot
from unknot import events

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$(?:\n+```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


BLOCKS = [
    pytest.param(*block.groups(), id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(BLOCK.finditer(read(page)), start=1)
]


@pytest.mark.parametrize(("code", "output"), BLOCKS)
def test_block_runs(code, output, tmp_path):
    (tmp_path / "block.py").write_text(code, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "block.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    if output is not None:
        assert done.stdout == output


def test_no_block_is_skipped():
    assert len(BLOCKS) == sum(read(page).count("```py") for page in PAGES) > 0


def test_the_readme_shows_the_quick_start():
    program = BLOCK.search(read(ROOT / "README.md"))[1]
    assert read(ROOT / "examples/quickstart.py").endswith(program)


def test_the_reference_has_every_public_name_and_event():
    classes = [getattr(events, name) for name in events.__all__ if name != "Event"]
    kinds = [event.__struct_config__.tag for event in classes]
    reference = read(ROOT / "docs/reference.md")
    missing = [
        name
        for name in [*unknot.__all__, *kinds]
        if not re.search(rf"`(await |with |@)?{re.escape(name)}\b", reference)
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", read(page))):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target
