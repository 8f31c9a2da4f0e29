"""The manual's examples run, and its links lead somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest

from ckptd.ipc.daemon_pb2 import StatusResponse
from support.jobs import run_alone

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/*.md")])


def examples(page):
    """Its Python blocks, but for those marked as needing more than one plain process."""
    blocks = re.findall(r"(<!-- not run -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for skipped, code in blocks if not skipped]


def run_page(rank, page, folder):
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    namespace = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), namespace)
    return True


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path):
    assert run_alone(run_page, page, tmp_path)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def field_names(message):
    for field in message.fields:
        yield field.name
        if field.message_type:
            yield from field_names(field.message_type)


def test_the_manual_names_every_field_of_status():
    manual = (ROOT / "docs/cli.md").read_text().partition("A **daemon** has")[2]
    assert [name for name in field_names(StatusResponse.DESCRIPTOR) if f"`{name}`" not in manual] == []
