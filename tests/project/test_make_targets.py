"""Which tests `make test-fast` and `make test-gpu` select."""

import os
import re
import subprocess
import sys

import pytest
from parts import ROOT

BARE_MACHINE = """
import re, sys
from importlib.metadata import packages_distributions, requires

def with_dependencies(name):
    needs = (re.match(r"[\\w.-]+", line)[0] for line in requires(name) or [] if ";" not in line)
    return {name.lower().replace("_", "-")}.union(*map(with_dependencies, needs))

kept = set().union(*map(with_dependencies, ["torch", "numpy", "pytest", "tqdm", "xxhash"]))
for package, owners in packages_distributions().items():
    names = {owner.lower().replace("_", "-") for owner in owners}
    if not any(name in kept or name.startswith(("stoker", "nvidia", "cuda")) for name in names):
        sys.modules.setdefault(package, None)
"""
"""As sitecustomize, it hides all but torch, NumPy, pytest and what `import stoker` needs."""


def run(*command, **variables):
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def collected(*options, **variables):
    result = run(sys.executable, "-m", "pytest", "--collect-only", "-q", *options, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r"^\S+\.py::.*", result.stdout, re.M)


@pytest.fixture
def bare_machine(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    variables = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "src")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    assert run(sys.executable, "-c", "import hypothesis", **variables).returncode != 0
    return variables


def test_the_fast_tests_cover_every_package():
    packages = {path.parent.name for path in ROOT.glob("src/stoker/*/__init__.py")}
    folders = {test.split("/")[1] for test in collected("-m", "not slow", "tests")}
    assert "engine" in packages
    assert packages - folders == set()


def test_each_name_in_the_list_of_slow_tests_exists():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    lines = (ROOT / "tests/slow.txt").read_text().splitlines()
    names = {line for line in lines if line and not line.startswith("#")}
    assert names - set(re.findall(r"^def (\w+)", source, re.M)) == set()


def test_a_bare_machine_collects_every_gpu_test_and_fails_without_a_gpu(bare_machine):
    expected = collected("-m", "gpu", "tests")
    assert collected("--gpu", "tests", **bare_machine) == expected
    result = run(sys.executable, "-m", "pytest", "--gpu", "tests", **bare_machine)
    assert result.returncode == 1
    assert re.search(f"there is no GPU.* none of the {len(expected)} GPU tests", result.stdout)


def test_a_bare_machine_runs_the_gpu_benchmark(bare_machine):
    options = ["--device", "cpu", "--width", "8", "--rounds", "1"]
    result = run(sys.executable, "-m", "benchmarks.gpu", *options, **bare_machine)
    assert result.returncode == 0, result.stderr


GPU_TESTS = """
import absent.inner
import pytest
from absent import given, strategies

CASES = [absent.inner.Thing(3)]

@pytest.mark.parametrize("case", CASES)
@given(strategies.text() | strategies.none())
def test_on_the_cpu(case, x):
    assert False

@pytest.mark.gpu
def test_that_needs_no_package():
    with pytest.raises(ModuleNotFoundError):
        import absent

@pytest.mark.gpu
def test_that_needs_the_package():
    assert absent.inner.is_right()
"""
WITH_A_GPU = """
from dataclasses import replace
from requirements import REQUIREMENTS

REQUIREMENTS["gpu"] = replace(REQUIREMENTS["gpu"], probe=lambda: True)
"""


def test_a_gpu_test_runs_beside_a_missing_package_and_skips_if_it_uses_it(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    (tmp_path / "tests/conftest.py").write_text(WITH_A_GPU)
    (tmp_path / "tests/test_it.py").write_text(GPU_TESTS)
    result = run(
        *(sys.executable, "-m", "pytest", "-q", "-p", "requirements", "-p", "gpu_only"),
        *("--gpu", tmp_path / "tests"),
        PYTHONPATH=str(ROOT / "tests"),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    *_, group, totals = result.stdout.splitlines()
    assert totals.startswith("1 passed, 1 skipped"), result.stdout
    assert group.startswith("1 skipped: needs the package absent.")
