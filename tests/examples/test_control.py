"""The control example: its gradient, what it learns, and its resume."""

import re
import subprocess
import sys

import pytest
import torch
from parts import ROOT, column, read_rows, timeless

from examples import control
from stoker import Events

pytestmark = pytest.mark.ipopt


def test_a_plan_follows_the_pendulum_and_has_the_derivatives_of_re_solves():
    states = torch.tensor([[0.3, -0.2], [1.0, 3.0]], dtype=torch.float64)
    weights = torch.tensor([3.0, 1.0], dtype=torch.float64, requires_grad=True)
    x, state = control.plan(states, weights).x.detach(), states
    assert x[:, :, 0].abs().max().item() == pytest.approx(control.MOST_TORQUE)
    for row in x.unbind(1):
        state = control.advance(state, row[:, 0])
        torch.testing.assert_close(row[:, 1:], state)
    assert torch.autograd.gradcheck(
        lambda weights: control.plan(states, weights).x[:, :3, 0], weights, eps=1e-4
    )


def test_a_resumed_run_has_the_same_bits_and_keeps_its_warm_start(tmp_path):
    batches = control.demonstrations(pendulums=3, steps=3)

    def train(name, epochs, forgets=False):
        model = control.Cost()
        trainer = control.make_trainer(model, tmp_path / name)
        if forgets:
            forget = lambda: setattr(trainer.state, "warm_start", None)  # noqa: E731
            trainer.add_event_handler(Events.EPOCH_STARTED, forget)
        trainer.run(batches, max_epochs=epochs)
        return model().tolist(), timeless(read_rows(tmp_path / name / "log"))

    whole = train("whole", 3)
    train("resumed", 1)
    assert train("resumed", 3) == whole
    assert train("cold", 3, forgets=True) != whole


def test_the_script_learns_the_experts_weights_with_warm_starts(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/control.py"]
    result = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    learned = re.search(r"Learned weights: angle (\S+), speed (\S+)", result.stdout).groups()
    assert list(map(float, learned)) == pytest.approx(control.EXPERT_WEIGHTS.tolist(), rel=0.05)
    rows = read_rows(tmp_path / "log")
    assert column(rows, "loss")[-1] < 1e-2 * column(rows, "loss")[0]
    states, _ = control.demonstrations(steps=1)[0]
    cold = control.plan(states, control.EXPERT_WEIGHTS).iterations.max()
    assert max(column(rows, "solver_iterations")) < 0.7 * cold
