"""The checksum that decides what a rank leaves out of its file misses no difference."""

import pytest
import torch

from stoker.checkpointing.checksum import full_checksum


def one_hot(index, size=100_000):
    return torch.zeros(size).index_fill_(0, torch.tensor([index]), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: one_hot(1 + i),
        lambda i: torch.ones(5000).index_fill_(0, torch.tensor([2500 + i]), 2).to_sparse(),
        lambda i: one_hot(1 + i).bfloat16()[None].expand(2, -1).T,
        lambda i: torch.zeros(4).view([torch.float32, torch.int32][i]),
        lambda i: torch.zeros([(2, 3), (3, 2)][i]),
        lambda i: torch.zeros(0, 1 + i),
        lambda i: {"state": {i: 1.0}},
        lambda i: [[0, [1]], [[0], 1]][i],
        lambda i: [0] * 5000 + [i] + [0] * 5000,
        lambda i: [0, 0.0][i],
    ],
)
def test_states_have_one_checksum_only_if_they_are_equal(make):
    assert full_checksum(make(0)) == full_checksum(make(0)) != full_checksum(make(1))
