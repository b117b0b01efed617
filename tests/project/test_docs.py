"""The code in the README and the docs runs, and prints what the pages say."""

import enum
import importlib
import inspect
import re

import manual
import pytest
from parts import ROOT

import stoker

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = ["stoker"] + [
    f"stoker.{name}" for name in stoker.__all__ if inspect.ismodule(getattr(stoker, name))
]
WITH_CODE = [
    page
    for page in ROOT.glob("docs/*.md")
    if "```python" in page.read_text() and page not in manual.GUIDES
]


@pytest.mark.parametrize("page", sorted(WITH_CODE), ids=manual.name_of)
def test_the_code_prints_what_the_page_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed, expected = zip(*manual.outputs(page), strict=True)
    assert printed == expected


def test_the_readmes_script_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((printed, _),) = manual.outputs(ROOT / "README.md")
    assert "val/accuracy" in printed
    assert stoker.read_log("runs/digits")[-1]["val/accuracy"] > 0.8


@pytest.mark.parametrize("page", PAGES, ids=manual.name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text(errors="replace")
        headings = [
            h.lower().replace(" ", "-").replace(".", "")
            for h in re.findall(r"^#+ (.*)", target, re.M)
        ]
        names = re.findall(r"^::: (.*)", target, re.M)
        assert not anchor or anchor in headings + names


def call_of(name, value):
    """The name, with its arguments if users call it."""
    if name == "RemovableEventHandle" or issubclass(
        value if isinstance(value, type) else object, enum.Enum | Exception
    ):
        return name
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return name + re.sub(r"<function .*?>", "...", text).replace("'", '"')


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_every_public_name_with_its_arguments(name):
    module, text = importlib.import_module(name), (ROOT / "docs/reference.md").read_text()
    section = text.split(f"## {name}\n")[1].split("\n## ")[0]
    values = {each: getattr(module, each) for each in module.__all__}
    expected = [call_of(*each) for each in values.items() if not inspect.ismodule(each[1])]
    assert re.findall(r"^\| `([^`]*)` \|", section, re.M) == expected


def test_the_reference_has_every_member_of_an_engine():
    text = (ROOT / "docs/reference.md").read_text()
    members = [name for name in dir(stoker.Engine(lambda batch: None)) if name[0] != "_"]
    assert [name for name in members if f"`{name}`" not in text] == []
