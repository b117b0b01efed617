"""An OmegaConf config with an interpolation, mixup, and a warm-up before a cosine."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch.optim import lr_scheduler
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, FailOnNonFinite, LogReport, ObserveLR, Schedule

cfg = OmegaConf.create({"epochs": 3, "mixup": {"alpha": 0.4, "beta": "${mixup.alpha}"}})
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
warmup = lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=4)
cosine = lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)
scheduler = lr_scheduler.SequentialLR(optimizer, [warmup, cosine], milestones=[4])


def train_step(batch):
    x, y = batch
    share, order = np.random.beta(cfg.mixup.alpha, cfg.mixup.beta), torch.randperm(len(x))
    logits = model(share * x + (1 - share) * x[order])
    loss = share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])
    return update(optimizer, loss)


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(Schedule(scheduler, (1, "iteration")), ObserveLR(optimizer), FailOnNonFinite())
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=cfg.epochs)
