"""Models, batches and the plain loop that the ready-made steps are compared with."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from stoker import create_supervised_trainer


def parts(dtype=torch.float64, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def batches(*sizes, dtype=torch.float64, seed=1):
    options = {"generator": torch.Generator().manual_seed(seed), "dtype": dtype}
    return [(torch.randn(n, 3, **options), torch.randn(n, 2, **options)) for n in sizes]


def trainer_for(model, optimizer, steps=1, loss_fn=mse_loss, **options):
    return create_supervised_trainer(
        model, optimizer, loss_fn, gradient_accumulation_steps=steps, **options
    )


def on_large_batches(groups, loss_fn=mse_loss, clip=None):
    """A plain loop, with each group joined into one batch."""
    model, optimizer = parts(groups[0][0][0].dtype)
    for group in groups:
        x, y = map(torch.cat, zip(*group, strict=True))
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    return model


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def assert_close(model, expected):
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=1e-12)


def assert_same(model, expected):
    assert torch.equal(weights(model), weights(expected))


class Unsized:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)
