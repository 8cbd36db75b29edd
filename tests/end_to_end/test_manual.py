"""The manual's examples run, and its links lead somewhere.

On each page, in order and in one empty folder, a block with a title is written to that file, and an untitled `bash` or
`python` block is run. Commands that need a cluster, a GPU, a download or minutes are marked `sh`.
"""

import re
import sys

import pytest
from msgspec import inspect

from megatron_lite.recipe.spec import Recipe
from tests.support.commands import run
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PROGRAMS = {"bash": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def name(page):
    return str(page.relative_to(ROOT))


def has_examples(page):
    return any(language in PROGRAMS and not title for language, title, _ in BLOCK.findall(page.read_text()))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name)
def test_examples(page, tmp_path):
    # Newcomers follow the tutorial in any folder, so the bundled workflow has to bear a space.
    folder = tmp_path / ("my work" if page.name == "tutorial.md" else "work")
    folder.mkdir()
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(text)
        elif language in PROGRAMS:
            assert "Traceback" not in run(*PROGRAMS[language], text, cwd=folder)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def keys_of(kind):
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield field.name
            yield from keys_of(field.type)
    for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None), getattr(kind, "value_type", None)):
        if inner:
            yield from keys_of(inner)


def test_every_recipe_key_is_documented():
    page = (ROOT / "docs/recipes.md").read_text()
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert set(keys_of(inspect.type_info(Recipe))) - documented == set()
