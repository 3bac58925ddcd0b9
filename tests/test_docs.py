"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import yaml

import tensorprep as tp
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(server, photos, page):
    exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})
    assert list(Path().rglob("*.pt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pipelines_are_valid_and_links_lead_somewhere(page):
    for block in blocks(page, "yaml"):
        assert tp.Pipeline(**yaml.safe_load(block)).source
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / link).exists(), link
