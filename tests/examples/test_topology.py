"""The beam of the topology example against known figures, and the example from end to end."""

import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
import scipy.optimize
import torch
from parts import ROOT, column, files_in, read_rows, timeless

from examples.mbb_beam import Beam
from stoker import load_checkpoint
from stoker.solvers import check_gradient, differentiable, minimize

BEST = 233.71
UNIFORM = np.full(1200, 0.5)


def test_the_uniform_beam_has_the_known_compliance():
    assert Beam().objective(UNIFORM) == pytest.approx(1007.0221, abs=5e-5)


def test_optimality_criteria_reach_the_known_design():
    beam, design, change = Beam(), UNIFORM, 1
    while change > 0.01:
        compliance = beam.objective(design)
        wish = design * np.sqrt(-beam.gradient(design) / beam.jacobian(design))

        def moved(scale, wish=wish, design=design):
            return np.clip(np.clip(scale * wish, design - 0.2, design + 0.2), 0, 1)

        new = moved(scipy.optimize.brentq(lambda s: beam.constraints(moved(s)) - 0.5, 0, 100))
        design, change = new, np.abs(new - design).max()
    assert compliance == pytest.approx(BEST, abs=0.05)


@pytest.mark.parametrize("design", [UNIFORM, (np.arange(1200) % 7 > 0).astype(float)])
def test_the_gradient_passes_and_a_sensitivity_filters_output_does_not(design):
    beam, plain = Beam(), Beam(radius=1)
    assert check_gradient(beam, design, bounds=(0, 1))

    def filtered(design):
        return beam.filter @ (design * plain.gradient(design)) / np.maximum(design, 1e-3)

    assert check_gradient(plain, design.clip(0.1), bounds=(0.1, 1))
    result = check_gradient(differentiable(plain, filtered), design.clip(0.1), bounds=(0.1, 1))
    assert not result
    if design is UNIFORM:
        assert "a filter applied to the gradient alone" in str(result)


@pytest.mark.ipopt
def test_minimize_designs_a_beam_and_knows_what_more_material_is_worth():
    beam = Beam(rows=6, columns=18, radius=1.5)
    compliance, weights = differentiable(beam), torch.tensor(beam.volume_weights)

    def best(volume):
        return minimize(
            lambda x, volume: compliance(x),
            UNIFORM[: beam.size],
            volume,
            constraints=lambda x, volume: weights @ x - volume,
            bounds=(0, 1),
            constraint_bounds=(None, 0),
        ).value

    volume = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(best, (volume,), eps=1e-4, rtol=1e-3)


def run_example(out, *options):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/topology.py"]
    result = subprocess.run([*command, "--out", out, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.ipopt
def test_both_designs_meet_the_volume_and_come_near_the_best_and_training_resumes(tmp_path):
    run_example(tmp_path, "--epochs", "2")
    early = timeless(read_rows(tmp_path / "log"))
    printed = run_example(tmp_path)
    assert "Uniform: compliance 1007.0221" in printed
    assert "The gradient is right" in printed
    rows = read_rows(tmp_path / "log")
    assert (column(rows, "epoch"), timeless(rows[:2])) == (list(range(1, 13)), early)
    assert {"model", "optimizer"} <= load_checkpoint(tmp_path).keys()
    files = files_in(tmp_path)
    assert [name for name in files if name.startswith(("designs", "earlier"))] == [
        f"designs/{epoch:03}.png" for epoch in range(1, 13)
    ]

    for name in ("IPOPT", "Network"):
        figures = re.search(rf"{name}: compliance (\S+), volume (\S+)", printed).groups()
        compliance, volume = map(float, figures)
        assert compliance <= 1.05 * BEST
        assert volume <= 0.5
        # The picture is that design: as a beam of its own it has the same figures.
        density = 1 - matplotlib.image.imread(tmp_path / f"{name.lower()}.png")[::8, 480::8, 0]
        assert density.mean() == pytest.approx(volume, abs=0.005)
        assert Beam(radius=1).objective(density.ravel()) == pytest.approx(compliance, rel=0.02)
