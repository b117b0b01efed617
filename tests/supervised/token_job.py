"""A job with padded targets of very different lengths, and the same as one large batch."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from stoker import create_trainer

WIDTH, CLASSES, MAX_NORM = 12, 5, 0.4


def make_batches(lengths, seed=0):
    """A batch for each list of lengths, with a string as a real dataset's batch may have."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for each in lengths:
        labels = torch.randint(CLASSES, (len(each), WIDTH), generator=generator)
        labels[torch.arange(WIDTH) >= torch.tensor(each)[:, None]] = -100
        x = torch.randn(len(each), WIDTH, 3, generator=generator, dtype=torch.float64)
        batches.append({"name": [f"sample {n}" for n in each], "x": x, "labels": labels})
    return batches


def count_tokens(batch):
    return (batch["labels"] != -100).sum()


def loss_of(model, batch):
    """Without a token, its gradient is NaN as well as its value."""
    losses = cross_entropy(model(batch["x"]).transpose(1, 2), batch["labels"], reduction="none")
    return (losses * (batch["labels"] != -100) / count_tokens(batch)).sum()


class Parts:
    def __init__(self, wrap=lambda model: model):
        torch.manual_seed(0)
        self.model = wrap(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, CLASSES)).double())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)
        self.scheduler = LambdaLR(self.optimizer, lambda n: (n + 1) / 4 if n < 3 else 3 / n)

    def trainer(self, **options):
        model = self.model
        defaults = {"weight": count_tokens, "scheduler": self.scheduler, "clip_grad_norm": MAX_NORM}
        return create_trainer(
            model, self.optimizer, lambda batch: loss_of(model, batch), **defaults | options
        )

    def weights(self):
        whole = (getattr(p, "full_tensor", p.detach)() for p in self.model.parameters())
        return torch.cat([each.detach().flatten() for each in whole])


def with_large_batches(groups):
    """The final weights, and the loss, rate and norm of each update."""
    parts, rows = Parts(), []
    for group in groups:
        batch = {key: torch.cat([each[key] for each in group]) for key in ("x", "labels")}
        parts.optimizer.zero_grad()
        loss = cross_entropy(parts.model(batch["x"]).transpose(1, 2), batch["labels"])
        loss.backward()
        norm = clip_grad_norm_(parts.model.parameters(), MAX_NORM)
        rate = parts.optimizer.param_groups[0]["lr"]
        rows.append({"loss": loss.item(), "lr": rate, "grad_norm": norm.item()})
        parts.optimizer.step()
        parts.scheduler.step()
    return parts.weights(), rows


def in_groups(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def numbers_in(log):
    return [{key: row[key] for key in ("loss", "lr", "grad_norm")} for row in log.log]
