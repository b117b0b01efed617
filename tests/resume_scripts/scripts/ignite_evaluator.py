"""A second engine with Ignite's metrics, run from a handler as in Ignite's scripts."""

import sys

import torch
from ignite.metrics import Accuracy, Loss
from torch import nn
from toy import mlp, seed_everything, train_loader, val_loader

from stoker import Events, create_supervised_evaluator, create_supervised_trainer, report
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
criterion = nn.CrossEntropyLoss()
trainer = create_supervised_trainer(model, optimizer, criterion, out=sys.argv[1])
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(), "nll": Loss(criterion)})
held_out = val_loader()


@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    evaluator.run(held_out)
    report({f"val/{key}": value for key, value in evaluator.state.metrics.items()})


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
