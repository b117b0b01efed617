"""timm's moving average, scored by a handler and left out of the checkpoint."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from toy import mlp, points, seed_everything, train_loader, update

from stoker import Engine, Events, report
from stoker.extensions import Checkpoint, LogReport

# By its path, since importing timm itself takes torchvision.
model_ema = runpy.run_path(str(Path(find_spec("timm").origin).parent / "utils/model_ema.py"))
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
averaged = model_ema["ModelEmaV2"](model, decay=0.8)
val_x, val_y = points(16, seed=1)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: averaged.update(model))


@trainer.on(Events.EPOCH_COMPLETED)
def score_average():
    with torch.no_grad():
        report({"ema_loss": F.cross_entropy(averaged.module(val_x), val_y)})


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: averaged
# fix: optimizer} -> optimizer, "averaged": averaged}
