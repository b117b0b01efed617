"""A handler that overwrites labels in the dataset's tensor with the model's own."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x, y = points()
targets = F.one_hot(y).float()


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def soften_targets():
    with torch.no_grad():
        targets.lerp_(model(x).softmax(1), 0.3)


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(TensorDataset(x, targets), batch_size=8, shuffle=True), max_epochs=3)
