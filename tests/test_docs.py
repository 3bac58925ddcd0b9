"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

import tensorprep as tp
from tensorprep.tasks.data.data import Run
from tests.helpers import ROOT, command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_COMMANDS = ("inspecting", "pipeline", "store", "tutorial")


def blocks(page, language):
    found = re.findall(rf"^```({language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(kind, text) if "|" in language else text for kind, text in found]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or p.stem == "store"], ids=lambda p: p.name
)
def test_examples_run(photos, page):
    """With the commands of those pages whose commands all end by themselves."""
    scope, has_commands = {"__name__": "__main__"}, page.stem in WITH_COMMANDS
    if page.stem == "tutorial":
        Path("pets.yaml").write_text(blocks(page, "yaml")[0])
    elif has_commands:
        tp.run(photos, quiet=True)
    for language, text in blocks(page, "python|sh"):
        if language == "python":
            exec(text, scope)
        for line in text.splitlines() if language == "sh" and has_commands else ():
            words = shlex.split(line, comments=True)[1:]
            command(*words, *["--yes"] * (words[0] == "rm"))
    assert list(Path().rglob("*.pt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pipelines_are_valid_and_links_lead_somewhere(page):
    for block in blocks(page, "yaml"):
        assert tp.Pipeline(**yaml.safe_load(block)).source
    for link, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"


def test_the_reference_has_each_name_and_the_recipes_each_example():
    reference, recipes = ((ROOT / f"docs/{name}.md").read_text() for name in ("api", "recipes"))
    names = [f"tp.{name}" for name in dir(tp)] + dir(Run)
    assert [name for name in names if "_" not in name[:4] and name not in reference] == []
    assert [path for path in ROOT.glob("examples/*.py") if path.name not in recipes] == []
