"""An endless generator over a second loader, which the step draws from."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


def forever(loader):
    while True:
        yield from loader


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
labelled = DataLoader(TensorDataset(*points()), batch_size=8, generator=torch.Generator())
unlabelled = DataLoader(points(56, seed=2)[0], batch_size=8, generator=torch.Generator())
unlabelled_batches = forever(unlabelled)
data = forever(labelled)


def train_step(batch):
    (x, y), extra = batch, next(unlabelled_batches)
    consistency = F.mse_loss(model(extra), model(extra))
    return update(optimizer, F.cross_entropy(model(x), y) + consistency)


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(data, max_epochs=3, epoch_length=4)

# warns: unlabelled_batches
# fix: batch, next(unlabelled_batches) -> batch
# fix: run(data, -> run(zip(data, unlabelled_batches),
