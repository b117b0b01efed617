"""What pytest does with tests whose requirements are missing, seen in real runs of it."""

import os
import subprocess
import sys
import textwrap

import pytest
import requirements
from parts import ROOT

CONFTEST = """
import pytest
pytest.register_assert_rewrite("requirements")
from requirements import REQUIREMENTS, Requirement

pytest_plugins = ["requirements"]
REQUIREMENTS["there"] = Requirement("what is there", lambda: "/its/path", "unused")
REQUIREMENTS["tool"] = Requirement("a tool", lambda: None, "make tool")
REQUIREMENTS["cluster"] = Requirement("a cluster", lambda: False, "rent one", optional_in_ci=True)
"""
TESTS = """
import pytest
from requirements import require

@pytest.fixture(scope="module")
def tool():
    return require("tool")

@pytest.mark.there
def test_present():
    assert require("there") == "/its/path"

@pytest.mark.tool
def test_by_marker():
    assert False

@pytest.mark.parametrize("case", [1, 2])
def test_by_fixture(tool, case):
    assert False

@pytest.mark.cluster
def test_optional():
    assert False

@pytest.mark.xfail
def test_known_fault():
    assert False
"""
PROCESSES = pytest.mark.parametrize(
    "options", [[], ["-p", "xdist", "-n1"]], ids=["serial", "xdist"]
)


def run_pytest(folder, tests, *options, ci=""):
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_it.py").write_text(textwrap.dedent(tests))
    variables = {"CI": ci, "PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", *options]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


@PROCESSES
def test_a_run_passes_and_ends_with_each_skipped_group_and_its_command(tmp_path, options):
    result = run_pytest(tmp_path, TESTS, *options)
    assert result.returncode == 0, result.stdout
    *_, first, second, totals = result.stdout.splitlines()
    assert first == "1 skipped: needs a cluster. To enable: rent one"
    assert second == "3 skipped: needs a tool. To enable: make tool"
    assert totals.startswith("1 passed, 4 skipped, 1 xfailed")


@PROCESSES
def test_under_ci_only_an_optional_group_may_skip(tmp_path, options):
    result = run_pytest(tmp_path, TESTS, *options, ci="true")
    assert result.returncode == 1
    assert "A skip is a failure under CI: needs a tool. To enable: make tool" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("1 passed, 1 skipped, 1 xfailed, 3 errors")


@pytest.mark.parametrize(
    "tests",
    [
        "def test_it(): pytest.skip('no reason')",
        "@pytest.mark.skip\ndef test_it(): pass",
        "pytest.importorskip('no_such_package')",
    ],
)
def test_under_ci_a_skip_of_any_other_kind_fails_too(tmp_path, tests):
    result = run_pytest(tmp_path, f"import pytest\n{tests}", ci="true")
    assert result.returncode != 0
    assert "A skip is a failure under CI" in result.stdout


@pytest.mark.parametrize(
    ("variable", "name"),
    [("CHROMIUM", "chromium"), ("VISDOM_PYTHON", "visdom"), ("CXX", "compiler")],
)
def test_a_program_counts_only_if_it_works(tmp_path, monkeypatch, variable, name):
    program, probe = tmp_path / "program", requirements.REQUIREMENTS[name].probe
    monkeypatch.setenv(variable, str(program))
    assert not probe()
    program.touch(0o755)
    program.write_text("#!/bin/sh\nexit 1")
    assert not probe()
    program.write_text("#!/bin/sh\nexit 0")
    assert probe()
