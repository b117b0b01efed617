"""The ready-made trainer with accumulation, and an evaluator with a torchmetrics object."""

import sys

import torch
import torchmetrics
from torch import nn
from toy import mlp, seed_everything, train_loader, val_loader

from stoker import create_supervised_evaluator, create_supervised_trainer
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
criterion = nn.CrossEntropyLoss()
trainer = create_supervised_trainer(
    model, optimizer, criterion, gradient_accumulation_steps=2, clip_grad_norm=1.0, out=sys.argv[1]
)
f1 = torchmetrics.F1Score(task="multiclass", num_classes=3, average="macro")
evaluator = create_supervised_evaluator(model, {"loss": criterion, "f1": f1})
trainer.extend(Evaluate(model, evaluator, val_loader()), KeepBest(model, maximize="val/f1"))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
