"""Train a tiny denoiser on handwritten digits, and draw samples from the average of its weights.

    python examples/diffusion.py [--out DIR] [--updates N]

The samples are in report.html and in data/samples. Stop it at any moment and start it again: it
goes on to the same result. Needs scikit-learn, which ships the data: the test set of "Optical
Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak.
"""

import argparse
import math

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import mse_loss, one_hot
from torch.utils.data import DataLoader, TensorDataset

from stoker import create_trainer, report, sinks
from stoker.extensions import EMA, Checkpoint, Evaluate, KeepBest, LogReport
from stoker.media import Image

PIXELS, WIDTH, SAMPLING_STEPS = 64, 256, 40


class Denoiser(nn.Module):
    """An image is `cos(angle) * digit + sin(angle) * noise`. This gives its derivative by angle."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(6))
        self.embed = nn.Linear(PIXELS + 2 * 6 + 10, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, WIDTH)) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, PIXELS)

    def forward(self, images, angles, labels):
        phases = angles * self.frequencies
        hidden = self.embed(torch.cat([images, phases.sin(), phases.cos(), one_hot(labels, 10)], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def denoising_loss(model, digits, labels, generator=None):
    angles = torch.rand(len(digits), 1, generator=generator) * math.pi / 2
    noise = torch.randn(digits.shape, generator=generator)
    images = angles.cos() * digits + angles.sin() * noise
    return mse_loss(model(images, angles, labels), angles.cos() * noise - angles.sin() * digits)


@torch.no_grad()
def sample(model, labels):
    """Turns the same noise each time back to an angle of 0, in small steps."""
    images = torch.randn(len(labels), PIXELS, generator=torch.Generator().manual_seed(0))
    turn = math.pi / 2 / SAMPLING_STEPS
    for step in range(SAMPLING_STEPS, 0, -1):
        derivative = model(images, torch.full((len(labels), 1), step * turn), labels)
        images = math.cos(turn) * images - math.sin(turn) * derivative
    return images.clamp(-1, 1)


def load_data():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 8 - 1).float(), torch.tensor(labels)


def main():
    parser = argparse.ArgumentParser(description="Train a diffusion model on digits.")
    parser.add_argument("--out", default="runs/diffusion", metavar="DIR", help="the run's folder")
    parser.add_argument("--updates", type=int, default=4000, metavar="N")
    args = parser.parse_args()

    torch.manual_seed(0)
    digits, labels = load_data()
    loader = DataLoader(TensorDataset(digits[200:], labels[200:]), 128, shuffle=True)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    ema = EMA(model, optimizer, decay=0.995, warmup=True)

    def val_step(batch):
        return denoising_loss(model, *batch, torch.Generator().manual_seed(0))

    trainer = create_trainer(
        model, optimizer, lambda batch: denoising_loss(model, *batch), out=args.out, config=args
    )
    every = (500, "iteration")
    trainer.extend(
        ema,
        Evaluate(ema, val_step, [(digits[:200], labels[:200])], trigger=every, at_end=True),
        KeepBest(ema, minimize="val/loss"),
        LogReport(trigger=every, to=[sinks.Table(), sinks.HTML(), sinks.DataFiles(keys="samples")]),
        Checkpoint({"model": model, "optimizer": optimizer}, trigger=every),
    )

    @trainer.on(every)
    def draw():
        with ema.applied():
            images = sample(model, torch.arange(40) % 10).view(-1, 1, 8, 8)
        report({"samples": Image(images, value_range=(-1, 1), columns=10)})

    trainer.run(loader, max_iters=args.updates)


if __name__ == "__main__":
    main()
