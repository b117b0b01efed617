"""Runs the code on a page of the manual, in the current folder.

A `python` block runs in the page's one scope, and a `text` block after it is what it prints. One
with `title="name.py"` is written to that file instead. In a `console` block, each line that begins
with `$` is a command, and the lines after it are its output.
"""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from parts import ROOT

GUIDES = [ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/*/*.md"))]
"""The pages that train for real, and so print results that depend on rounding."""

_BLOCK = re.compile(
    r'^```(?:python(?: title="(?P<name>[^"]+)")?\n(?P<code>.*?)```\n(?:```text\n(?P<text>.*?)```)?'
    r"|console\n(?P<session>.*?)```)",
    re.DOTALL | re.MULTILINE,
)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_FRACTION = re.compile(r"\d+\.\d+(?:e-\d+)?")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def outputs(page):
    """Yields what each piece has printed, and what the page says that it prints."""
    scope = {"__name__": "__main__"}
    for block in _BLOCK.finditer(page.read_text()):
        if block["name"]:
            Path(block["name"]).write_text(block["code"])
        elif block["code"]:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block["code"], page.name, "exec"), scope)
            yield printed.getvalue(), block["text"] or ""
        else:
            for command, expected in _COMMAND.findall(block["session"]):
                yield _run(command), expected


def _run(command):
    """Its output, as a terminal would show it."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run(
        ["bash", "-c", command],
        env=os.environ | offline | {"PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert result.returncode in (0, -signal.SIGKILL), result.stdout
    printed = result.stdout.replace(f"{Path.cwd()}/", "")
    return printed + "Killed\n" * bool(result.returncode)


def assert_same_but_for_rounding(printed, expected):
    """Other processors round otherwise, which may change a result's last digit."""
    assert _FRACTION.sub("#", printed).split() == _FRACTION.sub("#", expected).split()
    numbers = [list(map(float, _FRACTION.findall(text))) for text in (printed, expected)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.02)
