"""A module in Lightning's manner, which holds its own torchmetrics objects."""

import sys

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events, report
from stoker.extensions import Checkpoint, LogReport


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=3)
        self.auroc = torchmetrics.AUROC(task="multiclass", num_classes=3)

    def training_step(self, batch):
        x, y = batch
        logits = self.net(x)
        self.accuracy(logits, y)
        self.auroc.update(logits.detach(), y)
        return update(optimizer, F.cross_entropy(logits, y))

    def end_epoch(self):
        report({"accuracy": self.accuracy.compute(), "auroc": self.auroc.compute()})
        self.accuracy.reset()
        self.auroc.reset()


seed_everything()
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
trainer = Engine(model.training_step, out=sys.argv[1])
trainer.add_event_handler(Events.EPOCH_COMPLETED, model.end_epoch)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
