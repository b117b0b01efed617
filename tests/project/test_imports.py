"""What importing Stoker loads, each in a new process."""

import subprocess
import sys

import pytest

import stoker


def printed_by(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_training_loads_neither_rnn_nor_solvers_nor_matplotlib_until_they_are_used():
    code = """
import sys
from stoker import Engine, extensions, sinks
Engine(float).run([1])
def loaded(): return sum(n in sys.modules for n in ("stoker.rnn", "stoker.solvers", "matplotlib"))
print(loaded())
import stoker
print(stoker.rnn.LSTM.__name__, stoker.solvers.minimize.__name__, loaded())
"""
    assert printed_by(code) == ["0", "LSTM", "minimize", "2"]


def test_only_rnn_fails_with_a_torch_that_it_cannot_import():
    code = """
import sys, torch
del torch.nn.GRU, torch.nn.modules.rnn.GRU
from stoker import Engine
import stoker
print(Engine(float).run([1]).metrics["loss"], stoker.extensions.Checkpoint.name)
try:
    stoker.rnn
except (ImportError, AttributeError) as error:
    print("GRU" in str(error))
"""
    assert printed_by(code) == ["1.0", "Checkpoint", "True"]


def test_a_compiled_model_may_be_the_first_to_use_a_name():
    code = """
import torch, stoker
@torch.compile(backend="eager")
def step(x):
    stoker.report({"sum": x.sum()})
print(stoker.Engine(lambda x: step(x)).run([torch.ones(2)] * 2).metrics["sum"])
"""
    assert printed_by(code) == ["2.0"]


def test_the_package_lists_its_names_and_refuses_others():
    assert set(stoker.__all__) <= set(dir(stoker))
    with pytest.raises(AttributeError, match="no attribute 'Enigne'"):
        stoker.Enigne  # noqa: B018
