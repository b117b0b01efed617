"""NumPy 1.26 on Windows makes int32 where other builds make int64. torch's indices need int64."""

import sys

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn as torch_rnn

from stoker import rnn


class WindowsNumpy:
    def __getattr__(self, name):
        function = getattr(np, name)
        if name not in ("array", "arange", "full", "cumsum"):
            return function

        def narrowed(*args, **kwargs):
            result = function(*args, **kwargs)
            is_asked_for = any(each is np.int64 for each in (*args, *kwargs.values()))
            return (
                result.astype(np.int32) if result.dtype == np.int64 and not is_asked_for else result
            )

        return narrowed


@pytest.fixture(autouse=True)
def as_on_windows(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("stoker.rnn.") and hasattr(module, "np"):
            monkeypatch.setattr(module, "np", WindowsNumpy())


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("lengths", [[23, 3, 41, 11], [37, 38, 38, 36]], ids=["ragged", "even"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_layers_and_packing_give_torchs_results(kind, lengths, bidirectional):
    torch.manual_seed(0)
    ours = getattr(rnn, kind)(3, 5, bidirectional=bidirectional)
    theirs = getattr(torch.nn, kind)(3, 5, bidirectional=bidirectional)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(max(lengths), len(lengths), 3, requires_grad=True)
    sequences = [x[:length, number] for number, length in enumerate(lengths)]

    def with_gradient(output, final):
        total = output.square().sum() + final[-1].sum()
        return output, final, torch.autograd.grad(total, x)

    def padded(packed, final, pad=rnn.pad_packed_sequence):
        return with_gradient(pad(packed)[0], final)

    packed = torch_rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    expected = padded(*theirs(packed), torch_rnn.pad_packed_sequence)
    torch.testing.assert_close(with_gradient(*ours(x, lengths=lengths)), expected)
    for packed in (rnn.pack_padded_sequence(x, lengths), rnn.pack_sequence(sequences)):
        assert packed.sorted_indices.dtype == packed.unsorted_indices.dtype == torch.int64
        torch.testing.assert_close(padded(*ours(packed)), expected)


@pytest.mark.parametrize("lengths", [[2, 0, 3], [3, 2, 0]], ids=["unsorted", "sorted"])
def test_an_empty_sequence_keeps_its_first_state(lengths):
    layer, first = rnn.GRU(3, 5), torch.randn(1, 3, 5)
    _, final = layer(torch.randn(3, 3, 3), first, lengths=lengths)
    assert (final == first).all(-1)[0].tolist() == [length == 0 for length in lengths]
