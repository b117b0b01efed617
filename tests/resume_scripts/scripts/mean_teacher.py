"""A teacher that is the moving average of its student, with both named."""

import copy
import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
teacher = copy.deepcopy(model).requires_grad_(False)


def train_step(engine, batch):
    x, y = batch
    logits = model(x)
    consistency = F.mse_loss(logits, teacher(x + 0.1 * torch.randn_like(x)))
    loss = update(optimizer, F.cross_entropy(logits, y) + consistency)
    decay = min(1 - 1 / engine.state.iteration, 0.99)
    for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
        average.data.lerp_(parameter.data, 1 - decay)
    return loss


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "teacher": teacher, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
