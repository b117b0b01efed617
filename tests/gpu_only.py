"""`pytest --gpu` runs the GPU tests alone, on a machine that may lack the other tests' packages.

A GPU test stands beside its CPU siblings, in a file that may import hypothesis or Ignite. While
such a file is collected, each package that it cannot import is replaced by a placeholder. Only the
tests' own files get placeholders, so Stoker and torch see the machine as it is.
"""

import builtins
import warnings
from unittest import mock

import pytest
import torch
from requirements import probe, skip_for_lack_of


class MissingPackage:
    """Allows what a file does as it is imported. A test that uses it is skipped."""

    is_collecting = False

    def __init__(self, name):
        self.__name = name

    def __call__(self, *args, **kwargs):
        if not MissingPackage.is_collecting:
            skip_for_lack_of(f"the package {self.__name}", 'pip install ".[test]"')
        return self

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest and inspect recognise objects by such names.
            raise AttributeError(name)
        return self()

    __or__ = __call__  # As between two of hypothesis's strategies


class GPUOnly:
    def __init__(self, config):
        self.folder = str(config.rootpath / "tests")

    def pytest_ignore_collect(self, collection_path):
        if collection_path.is_file() and b"mark.gpu" not in collection_path.read_bytes():
            return True
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self):
        real_import = builtins.__import__

        def import_or_replace(name, globals=None, *args, **kwargs):
            importer, package = (globals or {}).get("__file__") or "", name.partition(".")[0]
            if package == "stoker" or not importer.startswith(self.folder):
                return real_import(name, globals, *args, **kwargs)
            try:
                # The machine's version of a package may warn as it is imported.
                with warnings.catch_warnings(action="ignore"):
                    return real_import(name, globals, *args, **kwargs)
            except ModuleNotFoundError as error:
                if (error.name or "").partition(".")[0] != package:
                    raise
                return MissingPackage(package)

        with (
            mock.patch.object(builtins, "__import__", import_or_replace),
            mock.patch.object(MissingPackage, "is_collecting", True),
        ):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj):
        """Passes over a test whose decorator was a placeholder, which pytest would warn of."""
        return [] if isinstance(obj, MissingPackage | pytest.MarkDecorator) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if not (session.config.option.collectonly or session.testsfailed or probe("gpu")):
            pytest.exit(
                f"there is no GPU: torch {torch.__version__} finds no CUDA device, so none of the "
                f"{len(session.items)} GPU tests was run.",
                returncode=pytest.ExitCode.TESTS_FAILED,
            )


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU tests, and fail without a GPU")


def pytest_configure(config):
    if config.getoption("gpu"):
        config.option.markexpr = "gpu"
        config.pluginmanager.register(GPUOnly(config))
