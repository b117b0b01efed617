"""Turns the examples in docstrings into Markdown's code blocks, for the site."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            text = obj.docstring.value.replace("::\n\n", ":\n\n")
            obj.docstring.value = DOCTEST.sub(lambda found: f"```pycon\n{found[0]}\n```", text)
