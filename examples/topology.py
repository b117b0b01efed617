"""Design a stiff beam twice: with IPOPT, and by training a network through the same NumPy solver.

    python examples/topology.py [--out DIR] [--epochs N]

Leaves `ipopt.png`, `network.png`, a picture for each epoch in `designs/`, the log and its plot in
DIR. Stop the training at any moment, and it goes on from there when you run it again. Needs SciPy
and cyipopt.
"""

import argparse

import matplotlib.image
import numpy as np
import scipy.optimize
import torch
from mbb_beam import Beam
from torch import nn

from stoker import Engine, Events, sinks
from stoker.extensions import Checkpoint, LogReport
from stoker.solvers import check_gradient, differentiable

VOLUME = 0.5


class Designer(nn.Module):
    """A small network from an element's place to its density. Its designs fill VOLUME exactly."""

    def __init__(self, beam):
        super().__init__()
        places = torch.cartesian_prod(*(torch.arange(float(length)) for length in beam.shape))
        phases = places @ (0.3 * torch.randn(2, 32))  # Waves let it draw thin bars.
        self.register_buffer("waves", torch.cat([phases.sin(), phases.cos()], dim=1))
        self.register_buffer("volume_weights", torch.tensor(beam.volume_weights))
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self):
        logits = self.layers(self.waves).squeeze(1).double()
        # Search for the shift that gives the volume, outside autograd.
        with torch.no_grad():
            reach = logits.abs().max().item() + 10
            shift = scipy.optimize.brentq(
                lambda shift: self.volume_weights @ (logits + shift).sigmoid() - VOLUME,
                -reach,
                reach,
            )
        # A Newton step from there changes no value, but tells autograd how the shift would move.
        design = (logits + shift).sigmoid()
        excess = self.volume_weights @ design - VOLUME
        slope = self.volume_weights @ (design * (1 - design)).detach()
        return (logits + shift - excess / slope).sigmoid()


def draw(files, name, beam, design):
    """The whole beam: the half that is modelled, and its mirror image."""
    half = (beam.filter @ design).reshape(beam.shape)
    pixels = np.kron(np.hstack([half[:, ::-1], half]), np.ones((8, 8)))
    with files.write(name) as file:
        matplotlib.image.imsave(file, pixels, cmap="gray_r", vmin=0, vmax=1, format="png")


def summarize(name, beam, design):
    print(f"{name}: compliance {beam.objective(design):.4f}, volume {beam.constraints(design):.4f}")


def solve_with_ipopt(nlp, start):
    for option in {"print_level": 0, "sb": "yes", "tol": 1e-3, "bound_relax_factor": 0.0}.items():
        nlp.add_option(*option)
    design, info = nlp.solve(start)
    if info["status"] not in (0, 1):
        raise SystemExit(info["status_msg"].decode())
    return design


def main():
    parser = argparse.ArgumentParser(description="Design a beam with IPOPT and with a network.")
    parser.add_argument("--out", default="runs/topology", metavar="DIR", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=12, metavar="N", help="of 25 steps each")
    arguments = parser.parse_args()

    beam = Beam()
    nlp = beam.problem(VOLUME)
    compliance = differentiable(nlp)
    uniform = np.full(beam.size, VOLUME)
    summarize("Uniform", beam, uniform)

    verdict = check_gradient(compliance, uniform, bounds=(0, 1))
    print(f"{verdict} ({verdict.evaluations} evaluations)")
    if not verdict:
        raise SystemExit(1)

    by_ipopt = solve_with_ipopt(nlp, uniform)
    summarize("IPOPT", beam, by_ipopt)

    torch.manual_seed(0)
    model = Designer(beam)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, betas=(0.9, 0.99))

    def step(batch):
        optimizer.zero_grad()
        value = compliance(model())
        value.log().backward()  # So that the steep first steps do not stunt Adam's later ones.
        optimizer.step()
        return {"compliance": value}

    trainer = Engine(step, out=arguments.out)
    trainer.extend(
        LogReport(to=[sinks.Table(), sinks.Plot()]),
        # The beam keeps its latest solution only so as not to solve twice.
        Checkpoint({"model": model, "optimizer": optimizer}, ignore=["beam.*"]),
    )

    @trainer.on(Events.EPOCH_COMPLETED)
    def draw_progress(engine):
        draw(engine.files, f"designs/{engine.state.epoch:03}.png", beam, model().detach().numpy())

    trainer.run(max_epochs=arguments.epochs, epoch_length=25)

    by_network = model().detach().numpy()
    summarize("Network", beam, by_network)
    draw(trainer.files, "ipopt.png", beam, by_ipopt)
    draw(trainer.files, "network.png", beam, by_network)
    print(f"See ipopt.png, network.png and designs/ in {trainer.out}")


if __name__ == "__main__":
    main()
