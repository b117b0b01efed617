"""What pip makes of pyproject.toml."""

import tomllib

import pytest
from packaging.requirements import Requirement
from parts import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SPECIFIERS = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(
    ("package", "version", "is_accepted"),
    [
        ("torch", "2.11.0a0+git1234abc", True),
        ("torch", "2.11.0.dev20260101+cu130", True),
        ("torch", "2.11.0+cu130", True),
        ("torch", "2.14.1", True),
        ("torch", "2.10.1", False),
        ("numpy", "1.26.0", True),
    ],
)
def test_an_installed_version_is_kept_if_it_is_new_enough(package, version, is_accepted):
    # pip allows prereleases when it checks what is already installed.
    assert SPECIFIERS[package].contains(version, prereleases=True) == is_accepted
