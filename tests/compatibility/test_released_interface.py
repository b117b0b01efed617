"""Every public name of a release is still there, and takes the calls that it took.

To pin a release, put its `src` on PYTHONPATH and run this file, which prints the fixture.
"""

import enum
import importlib
import inspect
import json
import re

import pytest
from parts import ROOT

import stoker

FIXTURE = ROOT / "tests/fixtures/interface-da33741.json"
RELEASED = json.loads(FIXTURE.read_text() or "{}")


def instances():
    """Objects with public members that their classes do not show."""
    engine = stoker.Engine(lambda batch: None)
    return {
        "stoker.Engine": engine,
        "stoker.Engine.files": stoker.Engine(lambda batch: None, out="unused").files,
        "stoker.State": stoker.State(),
        "stoker.Window": stoker.Window(),
        "stoker.extensions.EarlyStopping": stoker.extensions.EarlyStopping(
            minimize="loss", patience=1
        ),
        "stoker.extensions.Evaluate": stoker.extensions.Evaluate(None, engine, [0]),
        "stoker.extensions.LogReport": stoker.extensions.LogReport(),
        "stoker.media.Text": stoker.media.Text(""),
        "stoker.media.Vector": stoker.media.Vector([0]),
    }


def parameters_of(value):
    """Each parameter's name, kind and default. None for what users do not call."""
    is_enum_or_error = isinstance(value, type) and issubclass(value, enum.Enum | Exception)
    if is_enum_or_error or value is stoker.RemovableEventHandle:
        return None
    if not (inspect.isroutine(value) or isinstance(value, type)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else default_text(p.default)]
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]


def default_text(default):
    return re.sub(r"<function .*>", "a function", repr(default))


def members_of(value):
    """Those that Stoker defines, and not those of torch's base classes."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    owners = [kind for kind in kinds if kind.__module__.startswith("stoker.")]
    names = {name for owner in (*owners, value) for name in vars(owner)}
    return sorted(name for name in names if name[0] != "_" and hasattr(value, name))


def interface():
    modules = [getattr(stoker, name) for name in stoker.__all__]
    public = {}
    for module in [stoker, *filter(inspect.ismodule, modules)]:
        assert importlib.import_module(module.__name__) is module
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    owners = {name: value for name, value in public.items() if isinstance(value, type)}
    for name, owner in (owners | instances()).items():
        public |= {f"{name}.{member}": getattr(owner, member) for member in members_of(owner)}
    return {name: parameters_of(value) for name, value in public.items()}


def takes_the_same_calls(then, now):
    positional = [p for p in then if p[1] != "KEYWORD_ONLY" and p[1] != "VAR_KEYWORD"]
    added = [p for p in now if p not in then]
    return (
        now[: len(positional)] == positional
        and all(parameter in now for parameter in then)
        and all(default is not None or kind.startswith("VAR_") for _, kind, default in added)
    )


@pytest.fixture(scope="module")
def today():
    return interface()


def test_no_released_name_is_gone(today):
    assert len(RELEASED) > 200
    assert sorted(RELEASED.keys() - today.keys()) == []


def test_released_calls_still_fit(today):
    called = {name: then for name, then in RELEASED.items() if then is not None}
    # Its filename=None means "best.pt" in any call that was possible then, which had no save=.
    called["stoker.extensions.KeepBest"] = [
        [name, kind, "None" if name == "filename" else default]
        for name, kind, default in called["stoker.extensions.KeepBest"]
    ]
    assert [n for n, then in called.items() if not takes_the_same_calls(then, today[n])] == []


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, True),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, renamed=2: None, False),
        (lambda a, b=1, *, c=2, required: None, False),
    ],
)
def test_only_optional_additions_count_as_the_same_calls(now, fits):
    then = parameters_of(lambda a, b=1, *, c=2: None)
    assert takes_the_same_calls(then, parameters_of(now)) == fits


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
