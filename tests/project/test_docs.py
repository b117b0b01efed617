"""The code in the README and the docs runs, and prints what the pages say."""

import inspect
import pkgutil
import re

import manual
import pytest
import yaml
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


def shown_in_the_reference():
    """Each name that a page takes from the docstrings, with the members that it lists."""
    text = "\n".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    return [
        (name, (yaml.safe_load(options) or {}).get("options", {}).get("members", []))
        for name, options in re.findall(r"^::: (.*)\n((?: +.*\n)*)", text, re.M)
    ]


def test_the_reference_shows_each_public_name_once():
    names = [
        f"{module}.{name}" for module in PUBLIC for name in pkgutil.resolve_name(module).__all__
    ]
    shown = [name for name, _ in shown_in_the_reference()]
    assert [name for name in names if name not in PUBLIC and shown.count(name) != 1] == []


def test_the_reference_has_every_member_of_an_engine():
    members = {name for name in dir(stoker.Engine(lambda batch: None)) if name[0] != "_"}
    not_public = re.findall(
        r"`(\w+)`", (ROOT / "docs/reference.md").read_text().split("An engine's")[1]
    )
    attributes = re.findall(r"^ +(\w+) \(.*\): ", stoker.Engine.__doc__, re.M)
    methods = dict(shown_in_the_reference())["stoker.Engine"]
    assert members == {*attributes, *methods, *not_public}
