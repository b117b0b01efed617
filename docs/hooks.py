"""MkDocs hooks that bring into the site what the manual links to outside `docs`."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
NOT_IN_NAV = InclusionLevel.NOT_IN_NAV
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#]+")


def in_site(path):
    """Where a file of the repository goes. Scripts become pages, so that a browser shows them."""
    is_script = not path.startswith("docs/")
    return PAGES.get(path) or path.removeprefix("docs/") + ".md" * is_script


def in_repository(page):
    return next((path for path, name in PAGES.items() if name == page), f"docs/{page}")


def target_of(link, page):
    return posixpath.normpath(posixpath.join(posixpath.dirname(in_repository(page)), link))


def on_files(files, config):
    def add(name, content, **options):
        files.append(File.generated(config, name, content=content, **options))

    for path, name in PAGES.items():
        add(name, (ROOT / path).read_text("utf-8"))
    add("highlight.css", HtmlFormatter().get_style_defs(".highlight"))
    linked = {
        target_of(link, page.src_uri)
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    for path in sorted(linked - PAGES.keys()):
        if not path.startswith("docs/"):
            language = "python" if path.endswith(".py") else "sh"
            code = (ROOT / path).read_text("utf-8")
            add(in_site(path), f"# {path}\n\n````{language}\n{code}````\n", inclusion=NOT_IN_NAV)


def on_page_markdown(markdown, page, **_):
    def moved(link):
        target = in_site(target_of(link[0], page.file.src_uri))
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return markdown if page.file.inclusion == NOT_IN_NAV else LINK.sub(moved, markdown)
