"""`BucketBatchSampler`, alone, in loaders, under the engine and on several ranks."""

import io
import json
import random
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker import Engine
from stoker.data import BucketBatchSampler
from stoker.extensions import Checkpoint

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.7, 1001).astype(int).tolist()


def sampler(**options):
    return BucketBatchSampler(LENGTHS, **{"max_tokens": 1500, **options})


def loader(kind=DataLoader, **options):
    return kind(range(len(LENGTHS)), batch_sampler=sampler(), collate_fn=list, **options)


def passes(data, count):
    return [list(data) for _ in range(count)]


def joined(batches):
    return sorted(index for batch in batches for index in batch)


@given(
    lengths=st.lists(st.integers(0, 60), min_size=1, max_size=80),
    batch_size=st.none() | st.integers(1, 9),
    max_tokens=st.none() | st.integers(60, 300),
    world_size=st.integers(1, 4),
    shuffle=st.booleans(),
)
def test_ranks_share_every_sample_once_in_as_many_batches_within_the_limits(
    lengths, batch_size, max_tokens, world_size, shuffle
):
    limits = {"batch_size": batch_size or (None if max_tokens else 4), "max_tokens": max_tokens}
    alone = len(BucketBatchSampler(lengths, **limits, shuffle=shuffle))
    each = (alone + world_size - 1) // world_size

    def ranks():
        return [
            BucketBatchSampler(lengths, **limits, shuffle=shuffle, rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]

    if each * world_size > len(lengths):
        with pytest.raises(ValueError, match=f"cannot give {world_size} ranks the same number"):
            ranks()
        return
    samplers = ranks()
    for _ in range(2):
        shares = [list(one) for one in samplers]
        assert {*map(len, shares), *map(len, samplers)} == {each}
        batches = [batch for share in shares for batch in share]
        assert joined(batches) == list(range(len(lengths)))
        for batch in batches:
            assert 1 <= len(batch) <= (limits["batch_size"] or len(lengths))
            assert not max_tokens or len(batch) * max(lengths[i] for i in batch) <= max_tokens


def test_batches_are_as_full_as_the_limits_allow():
    assert sorted(map(len, BucketBatchSampler(LENGTHS, 100))) == [1] + [100] * 10
    batches = list(sampler(shuffle=False))
    assert [LENGTHS[i] for batch in batches for i in batch] == sorted(LENGTHS)
    for batch, following in pairwise(batches):
        assert (len(batch) + 1) * LENGTHS[following[0]] > 1500
    assert len(sampler()) <= 1.05 * len(batches)


def test_at_each_step_the_ranks_get_neighbours_in_length():
    steps = zip(*(sampler(rank=rank, world_size=3) for rank in range(3)), strict=True)
    lengths = sorted(sorted(LENGTHS[i] for batch in step for i in batch) for step in steps)
    for shorter, longer in pairwise(lengths):
        assert shorter[-1] <= 1.04 * longer[0] + 1


def test_the_seed_and_the_epoch_decide_both_the_order_and_the_company():
    first, second = passes(sampler(), 2)
    assert [first, second] == passes(sampler(), 2)
    for other in (second, list(sampler(seed=1))):
        assert len({*map(frozenset, first)} & {*map(frozenset, other)}) < len(first) / 4
        assert list(map(len, first)) != list(map(len, other))
    assert second != list(sampler(seed=1))
    assert passes(sampler(shuffle=False), 2) == [list(sampler(shuffle=False, seed=1))] * 2


def test_after_set_epoch_further_passes_are_new_and_repeatable():
    plain, told = passes(sampler(), 4), sampler()
    told.set_epoch(2)
    repeats = passes(told, 3)
    assert repeats[0] == plain[2]
    assert len({str(each) for each in [*plain, *repeats]}) == 6
    told.set_epoch(2)
    assert passes(told, 3) == repeats


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_a_plain_loop_and_the_engine_get_the_same_epochs_from_a_loader(options):
    expected, seen = passes(sampler(), 3), []
    assert passes(loader(**options), 3) == expected
    Engine(seen.append).run(loader(**options), max_epochs=3)
    assert seen == [batch for epoch in expected for batch in epoch]


def test_it_leaves_the_global_random_streams_alone():
    def streams():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = streams()
    list(sampler())
    assert streams() == before


@pytest.mark.parametrize("epoch", [None, 5])
def test_the_state_from_before_a_pass_gives_that_pass_and_those_after(epoch):
    original, resumed = sampler(), sampler()
    if epoch:
        original.set_epoch(epoch)
    next(iter(original))
    torch.save(original.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert passes(resumed, 2) == passes(original, 2)


@pytest.mark.parametrize("kind", [DataLoader, stoker.data.DataLoader], ids=["torch", "stoker"])
@pytest.mark.parametrize(
    ("workers", "epoch_length", "crash"),
    [(0, None, 6), (0, None, 47), (1, None, 47), (0, 20, 47), (0, 50, 47), (0, 50, 97)],
)
def test_a_checkpointed_run_resumes_with_the_batches_that_it_would_have_had(
    kind, workers, epoch_length, crash, tmp_path
):
    def run(out, crash=None):
        def step(engine, batch):
            if engine.state.iteration == crash:
                raise ZeroDivisionError
            seen[engine.state.iteration] = batch

        engine, seen = Engine(step, out=tmp_path / out), {}
        engine.extend(
            Checkpoint({}, trigger=(5, "iteration") if crash else (1, "epoch"), ignore=["seen"])
        )
        engine.run(loader(kind, num_workers=workers), max_epochs=3, epoch_length=epoch_length)
        return seen

    with pytest.raises(ZeroDivisionError):
        run("stopped", crash)
    saved = crash // 5 * 5
    assert run("stopped") == {i: batch for i, batch in run("whole").items() if i > saved}


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_torchdatas_loader_resumes_inside_a_pass():
    original, resumed = loader(StatefulDataLoader), loader(StatefulDataLoader)
    list(original)
    batches = iter(original)
    next(batches), next(batches)
    resumed.load_state_dict(original.state_dict())
    _, second, third = passes(sampler(), 3)
    assert passes(resumed, 2) == [second[2:], third]


RANK = """
import json, sys, torch, torch.distributed as dist
from stoker.data import BucketBatchSampler

folder, rank = sys.argv[1], int(sys.argv[2])
lengths = json.load(sys.stdin)
early = BucketBatchSampler(lengths, max_tokens=1500)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
late = BucketBatchSampler(lengths, max_tokens=1500)
seen = torch.zeros(len(lengths))
for batch in late:  # A rank with a batch too many would wait here for ever.
    step = torch.zeros(len(lengths)).index_fill(0, torch.tensor(batch), 1)
    dist.all_reduce(step)
    seen += step
alone = BucketBatchSampler(lengths, max_tokens=1500, world_size=1)
print(json.dumps([seen.tolist(), list(early), len(early), list(alone)]))
dist.destroy_process_group()
"""


def test_real_ranks_take_their_place_from_the_process_group(tmp_path):
    (tmp_path / "lengths").write_text(json.dumps(LENGTHS))
    ranks = []
    for rank in "01":
        with (tmp_path / "lengths").open() as lengths:
            command = [sys.executable, "-c", RANK, tmp_path, rank]
            ranks.append(subprocess.Popen(command, stdin=lengths, stdout=subprocess.PIPE))
    try:
        texts = [process.communicate(timeout=120)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    outputs = [json.loads(text.splitlines()[-1]) for text in texts]  # Gloo may print lines too.
    for rank, (seen, early, length, alone) in enumerate(outputs):
        assert seen == [1] * len(LENGTHS)
        assert early == list(sampler(rank=rank, world_size=2))
        assert length == len(early)
        assert alone == list(sampler())


@pytest.mark.parametrize(
    "lengths", [np.array([3, 1, 2]), torch.tensor([3.0, 1, 2]), map(len, ["abc", "a", "ab"])]
)
def test_lengths_come_in_any_form(lengths):
    assert list(BucketBatchSampler(lengths, max_tokens=4.0, shuffle=False)) == [[1, 2], [0]]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1], {}, "batch_size=, max_tokens= or both"),
        ([1], {"batch_size": 0}, "batch_size= is 0"),
        ([1], {"batch_size": True}, "batch_size= is True"),
        ([1], {"max_tokens": 2.5}, "max_tokens= is 2.5"),
        ([1], {"batch_size": 1, "seed": None}, "seed= is None"),
        ([], {"batch_size": 1}, "lengths is empty"),
        ([1, -2], {"batch_size": 1}, r"lengths\[1\] is -2"),
        ([1, 2.5], {"batch_size": 1}, r"lengths\[1\] is 2.5"),
        ([[1, 2], [3]], {"batch_size": 1}, r"\[len\(s\) for s in sequences\]"),
        (torch.utils.data.TensorDataset(torch.ones(2, 3)), {"batch_size": 1}, "TensorDataset"),
        ([1, 9], {"max_tokens": 8}, r"lengths\[1\] is 9, which no batch of max_tokens=8"),
        ([1, 1], {"batch_size": 1, "world_size": 2}, "Give rank= too"),
        ([1, 1], {"batch_size": 1, "rank": 1}, "rank is 1, but world_size is 1"),
    ],
)
def test_a_slip_is_explained_at_once(lengths, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BucketBatchSampler(lengths, **options)
