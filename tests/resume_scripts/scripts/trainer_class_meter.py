"""A Trainer class with an average meter among its attributes."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class AverageMeter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total += value
        self.count += 1
        return self.total / self.count


class Trainer:
    def __init__(self):
        self.model = mlp()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.loss_meter = AverageMeter()

    def train_step(self, batch):
        x, y = batch
        loss = update(self.optimizer, F.cross_entropy(self.model(x), y))
        return {"average_loss": self.loss_meter.add(loss.item())}

    def fit(self, out):
        engine = Engine(self.train_step, out=out)
        to_save = {"model": self.model, "optimizer": self.optimizer}
        engine.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
        engine.run(train_loader(), max_epochs=3)


seed_everything()
Trainer().fit(sys.argv[1])

# warns: loss_meter
# fix: self.optimizer} -> self.optimizer, "loss_meter": self.loss_meter}
