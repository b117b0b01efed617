"""MoCo, with its queue in a buffer that is not persistent and its pointer in an int."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder_q = nn.Linear(6, 4)
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(40, 4)), persistent=False)
        self._pointer = 0

    def forward(self, x):
        for q, k in zip(self.encoder_q.parameters(), self.encoder_k.parameters(), strict=True):
            k.data = 0.9 * k.data + 0.1 * q.data
        query = F.normalize(self.encoder_q(x + 0.1 * torch.randn_like(x)))
        key = F.normalize(self.encoder_k(x))
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.clone().T], 1)
        self.queue[self._pointer : self._pointer + len(x)] = key
        self._pointer = (self._pointer + len(x)) % len(self.queue)
        return F.cross_entropy(logits / 0.2, torch.zeros(len(x), dtype=torch.long))


seed_everything()
model = MoCo()
optimizer = torch.optim.SGD(model.encoder_q.parameters(), lr=0.1, momentum=0.9)
trainer = Engine(lambda batch: update(optimizer, model(batch[0])), out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
