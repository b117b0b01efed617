"""`stoker verify` on the README's script, and on each example that has a `Checkpoint`."""

import re
import sys

import pytest
from parts import ROOT

from stoker.cli.main import main

pytestmark = pytest.mark.slow

NEEDS_A_MODEL = "finetune.py"  # test_finetune.py makes one, and verifies it.
SCRIPTS = [
    pytest.param(path, marks=[pytest.mark.ipopt] if path.name == "control.py" else [])
    for path in sorted(ROOT.glob("examples/*.py"))
    if "Checkpoint(" in path.read_text() and path.name != NEEDS_A_MODEL
]


@pytest.mark.parametrize("script", [*SCRIPTS, ROOT / "README.md"], ids=lambda path: path.name)
def test_verify_finds_the_example_exact(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if script.suffix == ".md":
        code = re.search(r"```python\n(.*?)```", script.read_text(), re.DOTALL)[1]
        (script := tmp_path / "train.py").write_text(code)
    status = main(["verify", "--", sys.executable, str(script)])
    said = capsys.readouterr().out
    assert (status, said.splitlines()[-1]) == (0, "exact"), said
