"""Center loss, with the centers in a global tensor that is updated in place."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
class_centers = torch.zeros(3, 3)


def train_step(batch):
    x, y = batch
    features = model(x)
    loss = update(optimizer, F.cross_entropy(features, y) + F.mse_loss(features, class_centers[y]))
    class_centers.index_add_(0, y, features.detach() - class_centers[y], alpha=0.1)
    return loss


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: class_centers
# fix: optimizer} -> optimizer, "class_centers": class_centers}
