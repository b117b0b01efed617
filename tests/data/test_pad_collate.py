from collections import namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import tensor
from torch.utils.data import DataLoader

from stoker import Engine
from stoker.data import BucketBatchSampler, pad_collate

same = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize(
    "form", [list, tensor, lambda s: np.array(s[::-1])[::-1], lambda s: list(tensor(s))]
)
def test_a_sequence_in_any_form_becomes_a_padded_batch_and_its_lengths(form):
    samples = [form([1, 2]), form([3, 4, 5])]
    same(pad_collate(samples), (tensor([[1, 2, 0], [3, 4, 5]]), tensor([2, 3])))
    time_major = pad_collate(samples, batch_first=False, padding_value=-1)
    same(time_major, (tensor([[1, 3], [2, 4], [-1, 5]]), tensor([2, 3])))


def test_the_form_of_a_batch_is_the_same_when_its_lengths_happen_to_be_equal():
    same(pad_collate([([1], 7), ([2], 8)]), ((tensor([[1], [2]]), tensor([1, 1])), tensor([7, 8])))


def test_fields_keep_their_places_and_each_has_its_own_lengths_and_padding():
    Pair = namedtuple("Pair", "source target")
    samples = [
        {"pair": Pair(torch.ones(1, 2), [4, 5]), "id": 3, "words": ["a"], "file": Path("a")},
        {"id": 9, "pair": Pair(torch.ones(2, 2), [6]), "words": [], "file": Path("b")},
    ]
    batch = pad_collate(samples, padding_value={"pair": (0.5, -100)})
    same(batch["pair"].source, (tensor([[[1, 1], [0.5, 0.5]], [[1, 1], [1, 1]]]), tensor([1, 2])))
    same(batch["pair"].target, (tensor([[4, 5], [6, -100]]), tensor([2, 1])))
    same(batch["id"], tensor([3, 9]))
    assert (batch["words"], batch["file"]) == ([["a"], []], [Path("a"), Path("b")])


@pytest.mark.parametrize(
    ("samples", "padded"),
    [
        ([[], [1]], tensor([[0], [1]])),
        ([tensor([]), tensor([1])], tensor([[0], [1]])),
        ([[], [[1.0, 2.0]]], tensor([[[0.0, 0.0]], [[1.0, 2.0]]])),
        ([[], []], torch.zeros(2, 0, dtype=torch.int64)),
        ([[], torch.zeros(0, 3)], torch.zeros(2, 0, 3)),
        ([[1], [0.5]], tensor([[1.0], [0.5]])),
    ],
)
def test_the_first_sample_does_not_decide_the_dtype_or_the_features(samples, padded):
    same(pad_collate(samples), (padded, tensor([len(each) for each in samples])))


def test_from_a_worker_the_engine_weights_a_batch_by_its_sequences():
    lengths = [1, 9, 2, 3, 8]
    data = DataLoader(
        [[1] * length for length in lengths],
        batch_sampler=BucketBatchSampler(lengths, max_tokens=18),
        collate_fn=pad_collate,
        num_workers=1,
    )
    state = Engine(lambda batch: {"length": batch[0].sum(1).double().mean()}).run(data)
    assert state.metrics["length"] == pytest.approx(np.mean(lengths))


@pytest.mark.parametrize(
    ("samples", "padding", "message"),
    [
        ([], 0, "no samples"),
        ([(1, 2), (3,)], 0, "make a sequence a list or a tensor"),
        ([{"a": [1]}, {"b": [1]}], 0, "must have the same fields"),
        ([([1], 0), (None, 0)], 0, r"samples\[1\]\[0\] is None"),
        ([[tensor([1, 2]), 0]], 0, "make them a tuple"),
        ([torch.ones(2, 5), torch.ones(2, 6)], 0, r"samples\[1\] has shape \(2, 6\).*time first"),
        ([np.ones(2, np.uint8)], -100, "is -100, which a sample, of torch.uint8, cannot hold"),
        ([([1.0], [1])], float("nan"), r"is nan, which a sample\[1\], of torch.int64"),
        ([([1], [1])], (0, 0, 0), "has 3 values, but a sample has 2 fields"),
        ([{"labels": [1]}], {"label": -100}, "Did you mean 'labels'"),
        ([[1]], "<pad>", "is '<pad>'"),
    ],
)
def test_a_slip_is_explained(samples, padding, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pad_collate(samples, padding_value=padding)
