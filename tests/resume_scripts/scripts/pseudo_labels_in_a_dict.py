"""Pseudo-labels that a handler puts in a global dict, for the step to look up."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, points, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
unlabelled, _ = points(12, seed=2)
pseudo_labels = {}


def train_step(batch):
    x, y = batch
    loss = F.cross_entropy(model(x), y)
    if pseudo_labels:
        guesses = torch.tensor(list(pseudo_labels.values()))
        loss = loss + F.cross_entropy(model(unlabelled[list(pseudo_labels)]), guesses)
    return update(optimizer, loss)


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def label_the_surest():
    confidence, labels = model(unlabelled).detach().softmax(1).max(1)
    for index in confidence.topk(4).indices.tolist():
        pseudo_labels[index] = labels[index].item()


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: pseudo_labels
# fix: optimizer} -> optimizer, "pseudo_labels": pseudo_labels}
