"""A torchmetrics object in a global, whose state_dict is empty by default."""

import sys

import torch
import torch.nn.functional as F
import torchmetrics
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events, report
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
train_recall = torchmetrics.Recall(task="multiclass", num_classes=3, average="macro")


def train_step(batch):
    x, y = batch
    logits = model(x)
    train_recall.update(logits, y)
    return update(optimizer, F.cross_entropy(logits, y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def report_recall():
    report({"recall": train_recall.compute()})
    train_recall.reset()


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: train_recall
# fix: optimizer} -> optimizer, "train_recall": train_recall}
