"""Distillation from a frozen teacher, which is not in the checkpoint."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
teacher = nn.Sequential(nn.BatchNorm1d(6), mlp()).eval().requires_grad_(False)
student = mlp()
optimizer = torch.optim.Adam(student.parameters(), lr=0.01)
TEMPERATURE = 2.0


def train_step(batch):
    x, y = batch
    with torch.no_grad():
        targets = F.softmax(teacher(x) / TEMPERATURE, dim=1)
    logits = student(x)
    soft = F.kl_div(F.log_softmax(logits / TEMPERATURE, dim=1), targets, reduction="batchmean")
    return update(optimizer, soft + F.cross_entropy(logits, y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"student": student, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
