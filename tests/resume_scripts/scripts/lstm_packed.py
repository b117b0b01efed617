"""An LSTM on packed sequences, with clipped gradients."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from toy import seed_everything

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, num_layers=2, dropout=0.2)
        self.head = nn.Linear(4, 2)

    def forward(self, sequences):
        self.lstm.flatten_parameters()
        _, (hidden, _) = self.lstm(pack_sequence(sequences, enforce_sorted=False))
        return self.head(hidden[-1])


seed_everything()
sequences = [torch.randn(random.randint(2, 5), 6) for _ in range(32)]
model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def train_step(batch):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch), torch.tensor([len(each) % 2 for each in batch]))
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return {"loss": loss, "grad_norm": norm}


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(sequences, batch_size=8, shuffle=True, collate_fn=list), max_epochs=3)
