"""Truncated backpropagation, with the LSTM's state kept on the module."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, tokens, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.hidden = None

    def forward(self, ids):
        output, hidden = self.lstm(self.embedding(ids), self.hidden)
        self.hidden = tuple(part.detach() for part in hidden)
        return self.head(output).transpose(1, 2)


seed_everything()
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
text = tokens(4, length=21)
chunks = [(text[:, i : i + 5], text[:, i + 1 : i + 6]) for i in range(0, 20, 5)]


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED)
def reset_hidden():
    model.hidden = None


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(chunks, max_epochs=3)
