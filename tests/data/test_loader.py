"""`stoker.data.DataLoader`, against torch's and against itself with other workers."""

import subprocess
import sys

import pytest
import torch
from jobs import Samples, Stream, noise, seed_all
from torch.utils import data as torch_data

from stoker import Engine
from stoker.data import DataLoader


def passes(loader, count=2):
    return [[batch.tolist() for batch in loader] for _ in range(count)]


def augmented(**options):
    return DataLoader(Samples(augment=True), batch_size=3, shuffle=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
def test_the_batches_are_the_same_for_any_workers(options):
    assert passes(augmented(seed=3, **options)) == passes(augmented(seed=3))


def test_each_batch_epoch_and_seed_has_noise_of_its_own():
    class Noise(Samples):
        def __getitem__(self, index):
            return noise()

    values = [
        value
        for seed in (0, 1, -1)
        for each in passes(DataLoader(Noise(), seed=seed), 3)
        for (value,) in each
    ]
    assert len(set(values)) == len(values) == 90


def test_the_global_streams_are_left_alone():
    seed_all(0)
    expected = noise()
    seed_all(0)
    passes(augmented())
    assert noise() == expected


def test_the_default_seed_is_the_one_that_torch_was_given():
    torch.manual_seed(7)
    loader = augmented()
    torch.manual_seed(8)
    assert loader.seed == 7
    assert passes(loader) == passes(augmented(seed=7)) != passes(augmented())


def test_torch_may_be_seeded_after_the_loader_is_built():
    code = (
        "import stoker, torch; l = stoker.data.DataLoader([0]); torch.manual_seed(5); print(l.seed)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "5\n"


def test_set_epoch_picks_the_pass_that_a_plain_loop_reaches():
    expected, loader = passes(augmented(seed=0), 3), augmented(seed=0)
    loader.set_epoch(2)
    assert passes(loader, 1) == expected[2:]


def test_an_epoch_longer_than_the_data_never_repeats_an_order():
    orders = []
    loader = DataLoader(range(20), batch_size=20, shuffle=True, seed=0)
    Engine(lambda batch: orders.append(tuple(batch.tolist()))).run(loader, 3, epoch_length=3)
    assert len(set(orders)) == 9
    assert all(sorted(order) == list(range(20)) for order in orders)


class Whole(Samples):
    def __getitems__(self, indices):
        return [index * 10 for index in indices]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Samples(), {"batch_size": 4}),
        (Samples(), {"batch_size": 4, "drop_last": True}),
        (Samples(), {"batch_size": None}),
        (Samples(), {"batch_sampler": [[3, 1], [2]], "num_workers": 1}),
        (Samples(), {"sampler": [5, 5, 0], "collate_fn": torch.cat}),
        (Whole(), {"batch_size": 3}),
        (Stream(), {"batch_size": 4}),
        (Stream(), {"batch_size": 5}),
        (Stream(), {"batch_size": 4, "drop_last": True}),
        (Stream(), {"batch_size": None}),
        (Stream(), {"batch_size": 2, "num_workers": 2, "persistent_workers": True}),
    ],
    ids=lambda value: type(value).__name__ if not isinstance(value, dict) else str(list(value)),
)
def test_without_chance_it_gives_torchs_batches(dataset, options):
    ours, theirs = DataLoader(dataset, **options), torch_data.DataLoader(dataset, **options)
    assert isinstance(ours, torch_data.DataLoader)
    assert passes(ours) == passes(theirs)
    if not isinstance(dataset, Stream):
        assert len(ours) == len(iter(ours)) == len(theirs)


def test_a_worker_sees_the_users_dataset():
    def shrink(worker):
        torch_data.get_worker_info().dataset.samples.size = 2

    assert len(list(DataLoader(Stream(), num_workers=1, worker_init_fn=shrink))) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_reaches_the_sampler_and_a_dataset_in_persistent_workers(workers):
    class Curriculum(Samples):
        def set_epoch(self, epoch):
            self.level = epoch

        def __getitem__(self, index):
            return self.level

    sampler = torch_data.DistributedSampler(range(2), num_replicas=1, rank=0)
    loader = DataLoader(
        Curriculum(), 2, sampler=sampler, num_workers=workers, persistent_workers=bool(workers)
    )
    for epoch in (4, 5):
        loader.set_epoch(epoch)
        assert passes(loader, 1) == [[[epoch, epoch]]]
        assert sampler.epoch == epoch


def test_slips_are_explained():
    with pytest.raises(TypeError, match="seed= is 1.5, not a whole number"):
        DataLoader([0], seed=1.5)
    with pytest.raises(ValueError, match="epoch= is -1, but must be a whole number from 0 up"):
        DataLoader([0]).set_epoch(-1)
