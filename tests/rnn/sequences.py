"""Recurrent layers beside torch's own, for the tests that compare the two."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils import rnn as torch_rnn

from stoker import rnn

KINDS = {
    "LSTM": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 2}),
    "GRU": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}
FEATURES, HIDDEN = 3, 5


def twins(kind, **options):
    """Our module and torch's, with the same weights."""
    name, fixed = KINDS[kind]
    ours, theirs = (getattr(home, name)(FEATURES, HIDDEN, **fixed, **options) for home in (rnn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def padded_for(module, lengths, spare=0):
    shape = [max(lengths) + spare, len(lengths)][:: -1 if module.batch_first else 1]
    weight = module.weight_ih_l0
    return torch.randn(*shape, FEATURES, dtype=weight.dtype, device=weight.device)


def state_for(module, batch):
    rows, weight = module.num_layers * (1 + module.bidirectional), module.weight_ih_l0
    draw = partial(torch.randn, rows, batch, dtype=weight.dtype, device=weight.device)
    h = draw(module.proj_size or HIDDEN)
    return (h, draw(HIDDEN)) if module.mode == "LSTM" else h


def parts(state):
    return [] if state is None else list(state) if isinstance(state, tuple) else [state]


def packed_by(functions, module, x, lengths, hx=None):
    first = module.batch_first
    packed = functions.pack_padded_sequence(x, lengths, batch_first=first, enforce_sorted=False)
    output, final = module(packed, hx)
    steps = x.shape[1 if first else 0]
    return functions.pad_packed_sequence(output, first, total_length=steps)[0], final


by_torch = partial(packed_by, torch_rnn)
by_packing = partial(packed_by, rnn)


def by_lengths(module, x, lengths, hx=None):
    return module(x, hx, lengths=lengths)


def results(call, module, x, lengths, hx=None):
    """The output, the final state, and all the gradients of a fixed random mix of them."""
    leaves = [each.requires_grad_() for each in (x, *parts(hx))]
    torch.manual_seed(1)
    output, final = call(module, x, lengths, hx)
    values = [output, *parts(final)]
    if not torch.is_grad_enabled():
        return values
    mix = torch.Generator().manual_seed(2)
    loss = sum((each * torch.randn(each.shape, generator=mix).to(each)).sum() for each in values)
    return [*values, *torch.autograd.grad(loss, [*leaves, *module.parameters()])]


def assert_same(ours, theirs, tolerance=2e-5):
    """Equal to within a share of each tensor's own scale."""
    assert len(ours) == len(theirs)
    for got, expected in zip(ours, theirs, strict=True):
        scale = max(expected.detach().abs().max().item(), 1)
        torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * scale)
