"""Train twelve small networks on scikit-learn's digits, and rank them on one page.

    python examples/sweep.py [--out DIR]

Open DIR/report.html afterwards. To watch the runs as they train, start this in another terminal:

    stoker report DIR --minimize val/loss -o DIR/report.html --watch

Stop it at any moment and run it again: finished runs are skipped, and the one under way goes on.
Needs scikit-learn, which ships the data: the test set of "Optical Recognition of Handwritten
Digits" by E. Alpaydin and C. Kaynak.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from stoker import Engine
from stoker.extensions import Checkpoint, Evaluate, LogReport


def train(config, samples, out, epochs):
    torch.manual_seed(0)
    train_loader = DataLoader(samples[:1400], batch_size=64, shuffle=True)
    val_loader = DataLoader(samples[1400:], batch_size=512)
    width = config["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)

    def train_step(batch):
        x, y = batch
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    def val_step(batch):
        x, y = batch
        logits = model(x)
        accuracy = (logits.argmax(1) == y).float().mean()
        return {"loss": cross_entropy(logits, y), "accuracy": accuracy}

    trainer = Engine(train_step, out=out, config=config)
    trainer.extend(
        Evaluate(model, val_step, val_loader),
        LogReport(),
        Checkpoint({"model": model, "optimizer": optimizer}, trigger=(5, "epoch")),
    )
    trainer.run(train_loader, max_epochs=epochs)


def main():
    parser = argparse.ArgumentParser(description="Sweep the rate and the width of a small network.")
    parser.add_argument("--out", default="runs/sweep", type=Path, metavar="DIR")
    parser.add_argument("--epochs", default=20, type=int)
    given = parser.parse_args()

    torch.set_num_threads(1)  # More only get in each other's way, in networks this small.
    images, labels = load_digits(return_X_y=True)
    samples = list(zip(torch.tensor(images / 16).float(), labels, strict=True))
    # The highest rate is far too high, as one in a sweep often is.
    for lr, width in itertools.product([0.003, 0.01, 0.03, 0.1, 0.3, 30.0], [16, 128]):
        out = given.out / f"lr{lr:g}" / f"width{width}"
        print(f"Training {out}", flush=True)
        train({"lr": lr, "width": width}, samples, out, given.epochs)

    for command in (["show"], ["report", "-o", given.out / "report.html"]):
        arguments = [*command, given.out, "--minimize", "val/loss"]
        subprocess.run([sys.executable, "-m", "stoker", *arguments], check=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:  # Checkpoint has said where it saved, so no traceback is needed.
        sys.exit(130)
