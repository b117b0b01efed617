"""How a refused value is described in an error."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from stoker.messages import describe


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32(1), "a float32 scalar"),
        (np.arange(3, dtype=np.int64), "an int64 ndarray of shape (3,)"),
        ([torch.ones(9, 9), "a"], "[<a torch.float32 Tensor of shape (9, 9)>, 'a']"),
        ({"model": torch.nn.ReLU()}, "{'model': <an object of type ReLU>}"),
        (pack_sequence([torch.ones(2)]), "an object of type PackedSequence"),
        ((0.5, None, True), "(0.5, None, True)"),
    ],
)
def test_a_value_is_described_without_its_contents(value, text):
    assert describe(value) == text
