"""A Trainer class whose bound methods are the step and the handlers."""

import sys

import torch
from torch import nn
from torch.optim import lr_scheduler
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


class Trainer:
    def __init__(self, out):
        self.model = mlp()
        self.criterion = nn.CrossEntropyLoss()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = lr_scheduler.StepLR(self.optimizer, step_size=1, gamma=0.5)
        self.loader = train_loader()
        self.engine = Engine(self.train_step, out=out)
        self.engine.add_event_handler(Events.EPOCH_COMPLETED, self.end_epoch)

    def train_step(self, engine, batch):
        x, y = batch
        return update(self.optimizer, self.criterion(self.model(x), y))

    def end_epoch(self):
        self.scheduler.step()

    def fit(self, epochs):
        to_save = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.engine.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
        self.engine.run(self.loader, max_epochs=epochs)


seed_everything()
Trainer(sys.argv[1]).fit(3)
