"""What some tests need and pip cannot always install, as a pytest plugin.

A test asks for a row of `REQUIREMENTS` with the marker of that name, and a fixture by calling
`require`. If it is missing the test is skipped, and the run ends with the command that enables it.
Under CI every skip is a failure, unless the test has a marker that is `optional_in_ci`.
"""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

IS_MAC = sys.platform == "darwin"


def succeeds(*command, stdin=b""):
    try:
        return subprocess.run(command, input=stdin, capture_output=True).returncode == 0
    except OSError:
        return False


def find_chromium():
    """One that starts: a download may lack system libraries, and Ubuntu's may be a stub."""
    if "CHROMIUM" in os.environ:
        candidates = [os.environ["CHROMIUM"]]
    else:
        candidates = [
            *("chromium", "chromium-browser", "google-chrome"),
            "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
            "/Applications/Chromium.app/Contents/MacOS/Chromium",
            *Path(sys.prefix, "browsers").glob("*/*/*headless[-_]shell"),
        ]
    paths = filter(None, map(shutil.which, candidates))
    return next((str(path) for path in paths if succeeds(path, "--version")), None)


def find_visdom():
    """The interpreter that can run the server."""
    python = os.environ.get("VISDOM_PYTHON") or Path(sys.prefix, "visdom/bin/python")
    return python if succeeds(python, "-c", "import visdom.server.run_server") else None


def has_cyipopt():
    return succeeds(sys.executable, "-c", "import cyipopt")


def has_compiler():
    """The one that Inductor calls, with the headers that its kernels include."""
    import torch

    compiler = os.environ.get("CXX", "clang++" if IS_MAC else "g++")
    folders = [sysconfig.get_path("include"), Path(torch.__file__).parent / "include"]
    command = [compiler, *(f"-I{folder}" for folder in folders), "-E", "-x", "c++", "-"]
    return succeeds(*command, stdin=b"#include <Python.h>\n#include <omp.h>\n")


def has_slurm():
    """Only `make test-slurm` asks for it, since its tests start daemons and take minutes."""
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    return "STOKER_TEST_SLURM" in os.environ and all(map(shutil.which, programs))


def has_torchscript():
    import torch

    return hasattr(torch.jit, "trace")


def has_gpu():
    import torch

    return torch.cuda.is_available()


@dataclass(frozen=True)
class Requirement:
    what: str
    probe: Callable[[], object]
    """Returns what it found, or something false."""
    command: str
    optional_in_ci: bool = False


REQUIREMENTS = {
    "chromium": Requirement(
        "Chromium or Chrome",
        find_chromium,
        "brew install --cask google-chrome" if IS_MAC else "sudo apt-get install chromium",
    ),
    "visdom": Requirement("a Visdom server", find_visdom, "make visdom"),
    "timm": Requirement("timm", lambda: find_spec("timm"), "make timm"),
    "ipopt": Requirement(
        "cyipopt",
        has_cyipopt,
        "brew install ipopt pkg-config && make ipopt"
        if IS_MAC
        else "sudo apt-get install coinor-libipopt-dev liblapack-dev libblas-dev pkg-config g++ "
        "python3-dev && make ipopt",
    ),
    "compiler": Requirement(
        "a C++ compiler",
        has_compiler,
        "xcode-select --install" if IS_MAC else "sudo apt-get install g++ python3-dev",
    ),
    "torchscript": Requirement(
        "a torch that has TorchScript", has_torchscript, "pip install -r constraints.txt"
    ),
    "slurm": Requirement(
        "Slurm and munge", has_slurm, "make test-slurm, as root on Debian", optional_in_ci=True
    ),
    "gpu": Requirement(
        "a CUDA GPU", has_gpu, "make test-gpu, on a machine that has one", optional_in_ci=True
    ),
}


@functools.cache
def probe(name):
    return REQUIREMENTS[name].probe()


def require(name):
    """Returns what the requirement's probe found, or skips the test."""
    if not probe(name):
        skip_for_lack_of(REQUIREMENTS[name].what, REQUIREMENTS[name].command)
    return probe(name)


def skip_for_lack_of(what, command):
    pytest.skip(f"needs {what}. To enable: {command}")


def reason_of(skipped_report):
    return skipped_report.longrepr[2].removeprefix("Skipped: ")


def fail_if_skipped_in_ci(report, node):
    is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    optional = (name for name, requirement in REQUIREMENTS.items() if requirement.optional_in_ci)
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_ci and is_skip and not any(map(node.get_closest_marker, optional)):
        report.longrepr = f"A skip is a failure under CI: {reason_of(report)}"
        report.outcome = "failed"
    return report


def pytest_configure(config):
    for name, requirement in REQUIREMENTS.items():
        config.addinivalue_line("markers", f"{name}: needs {requirement.what}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if marker.name in REQUIREMENTS:
            require(marker.name)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped_in_ci((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped_in_ci((yield), collector)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield  # So that the groups come after pytest's own summary.
    groups = Counter(map(reason_of, terminalreporter.stats.get("skipped", [])))
    if groups:
        terminalreporter.section("skipped", yellow=True)
    for reason, count in sorted(groups.items()):
        terminalreporter.line(f"{count} skipped: {reason}")


if __name__ == "__main__":
    sys.exit(not probe(sys.argv[1]))
