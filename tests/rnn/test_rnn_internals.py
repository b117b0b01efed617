"""The package works with a torch that lacks any one of the private names that it uses."""

import ast
import importlib
import sys
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest
import torch
from sequences import (
    FEATURES,
    HIDDEN,
    assert_same,
    by_lengths,
    by_torch,
    packed_by,
    padded_for,
    results,
    twins,
)
from torch import nn

import stoker
from stoker.rnn import internals

NAMES = [
    node.args[0].value
    for node in ast.walk(ast.parse(Path(internals.__file__).read_text()))
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "_find"
]


class Without:
    """Stands for an object that has lost the attribute at this dotted path."""

    def __init__(self, whole, path):
        self.whole, (self.first, _, self.rest) = whole, path.partition(".")

    def __getattr__(self, name):
        if name != self.first:
            return getattr(self.whole, name)
        if not self.rest:
            raise AttributeError(name)
        return Without(getattr(self.whole, name), self.rest)


def imported_without(path):
    """A fresh `stoker.rnn`, which saw no such name. torch's own code still needs it."""
    with mock.patch.dict(sys.modules), mock.patch.object(stoker, "rnn"):
        for name in [name for name in sys.modules if name.startswith("stoker.rnn")]:
            del sys.modules[name]
        sys.modules["torch"] = Without(torch, path)
        return importlib.import_module("stoker.rnn")


def test_this_torch_has_every_name():
    assert len(NAMES) > 10
    assert all(attrgetter(path)(torch) is not None for path in NAMES)
    assert internals.can_run_cpu_path()


@pytest.mark.parametrize("path", NAMES)
def test_the_layers_give_torchs_results_without(path):
    torch.manual_seed(0)
    torch.compiler.disable(len)  # It imports the compiler, which must get the real torch.
    rnn = imported_without(path)
    assert rnn.internals._find(path) is None
    for name in ("LSTM", "GRU"):
        ours, theirs = (getattr(home, name)(FEATURES, HIDDEN) for home in (rnn, nn))
        ours.load_state_dict(theirs.state_dict())
        for lengths in ([6, 15, 1], [2, 1]):
            x = padded_for(ours, lengths)
            expected = results(by_torch, theirs, x, lengths)
            assert_same(results(by_lengths, ours, x, lengths), expected)
            assert_same(results(lambda *a: packed_by(rnn, *a), ours, x, lengths), expected)


def test_torchs_path_finds_the_weights_without_torchs_private_list(monkeypatch):
    ours, theirs = twins("LSTM", num_layers=2, bidirectional=True)
    x = padded_for(ours, [2, 1])
    expected = results(by_torch, theirs, x, [2, 1])
    monkeypatch.delattr(nn.RNNBase, "_update_flat_weights")
    del ours._flat_weights
    assert_same(results(by_lengths, ours, x, [2, 1]), expected)
