"""A main() with argparse, closures and a random split."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, Evaluate, LogReport


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--smoothing", type=float, default=0.1)
    args = parser.parse_args()
    seed_everything()
    train_set, val_set = random_split(TensorDataset(*points(40)), [32, 8])
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

    def compute_loss(batch):
        x, y = batch
        return F.cross_entropy(model(x), y, label_smoothing=args.smoothing)

    trainer = Engine(lambda batch: update(optimizer, compute_loss(batch)), out=args.out)
    trainer.extend(Evaluate(model, compute_loss, DataLoader(val_set, batch_size=8)))
    to_save = {"model": model, "optimizer": optimizer}
    trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
    trainer.run(DataLoader(train_set, batch_size=8, shuffle=True), max_epochs=3)


if __name__ == "__main__":
    main()
