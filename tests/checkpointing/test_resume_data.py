"""Each kind of data is resumed exactly, or the user is told why not."""

import random
import time
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from jobs import Job, Killed, Samples, Stream, kill, sample
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import stoker
from stoker import Engine, Events
from stoker.checkpointing import replay
from stoker.extensions import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

OurLoader = stoker.data.DataLoader


class OwnGenerator(Samples):
    def __init__(self):
        super().__init__()
        self.transforms = [{"rng": np.random.default_rng(5)}]

    def __getitem__(self, index):
        return sample(index, self.transforms[0]["rng"].normal())


class HiddenGenerator(Samples):
    """A generator in a closure is not the dataset's own, and is not saved."""

    def __init__(self):
        super().__init__()
        rng = random.Random(5)
        self.rng = lambda: rng

    def __getitem__(self, index):
        return sample(index, self.rng().random())


class SavedGenerator(HiddenGenerator):
    def state_dict(self):
        return {"rng": self.rng().getstate()}

    def load_state_dict(self, state):
        self.rng().setstate(state["rng"])


class Noise(IterableDataset):
    """Its state brings the next batch back, but not how many are left."""

    def __init__(self):
        self.source = SavedGenerator()
        self.state_dict, self.load_state_dict = self.source.state_dict, self.source.load_state_dict

    def __iter__(self):
        return (self.source[0] for _ in range(10))


class ShuffleBuffer(Stream):
    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) == 4:
                yield buffer.pop(torch.randint(4, ()))
        yield from buffer


class SavedShuffleBuffer(Stream):
    def __init__(self, size=10):
        super().__init__(size)
        self.load_state_dict({"next": 0, "buffer": []})

    def __iter__(self):
        while self.next < len(self.samples) or self.buffer:
            while self.next < len(self.samples) and len(self.buffer) < 4:
                self.buffer.append(self.next)
                self.next += 1
            yield self.samples[self.buffer.pop(torch.randint(len(self.buffer), ()))]
        self.next = 0

    def state_dict(self):
        return {"next": self.next, "buffer": self.buffer}

    def load_state_dict(self, state):
        self.next, self.buffer = state["next"], state["buffer"]


class LazySampler(Sampler):
    def __len__(self):
        return 10

    def __iter__(self):
        left = list(range(10))
        while left:
            yield left.pop(torch.randint(len(left), ()))


class CountingSampler(LazySampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(10), 10))


class RotatingSampler(LazySampler):
    def __init__(self):
        self.order = list(range(10))

    def __iter__(self):
        self.order = self.order[3:] + self.order[:3]
        return iter(self.order)


class Batches:
    """A loader of the user's own, which knows its place."""

    def __init__(self):
        self.samples, self.at = Samples(augment=True), 0

    def __iter__(self):
        while self.at < 8:
            self.at += 2
            yield torch.stack([self.samples[self.at - 2], self.samples[self.at - 1]])
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (batch for batch in self.inner)


def loader(dataset, kind=DataLoader, **options):
    if not isinstance(dataset, IterableDataset) and "sampler" not in options:
        options["shuffle"] = True
    return kind(dataset, batch_size=3, **options)


def augmented(**options):
    return loader(Samples(augment=True), **options)


def batch_list():
    return [torch.stack([sample(i), sample(i + 5)]) for i in range(4)]


# The data have four batches: 3, 3, 3 and 1 samples.
WITHOUT_WORKERS = {
    "list": batch_list,
    "tensor": lambda: torch.stack(batch_list()),
    "augmented": augmented,
    "drop_last": lambda: loader(Samples(14, augment=True), drop_last=True),
    "generator=": lambda: augmented(generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: augmented(sampler=WeightedRandomSampler(range(1, 11), 10)),
    "counting sampler": lambda: augmented(sampler=CountingSampler()),
    "sampler's own order": lambda: loader(Samples(), sampler=RotatingSampler()),
    "own generator": lambda: loader(Subset(OwnGenerator(), range(10))),
    "dataset's state": lambda: loader(Subset(SavedGenerator(), range(10))),
    "stream": lambda: loader(Stream()),
    "stream of noise": lambda: loader(Noise()),
    "saved shuffle buffer": lambda: loader(SavedShuffleBuffer()),
    "own loader": Batches,
    "torchdata": lambda: augmented(kind=StatefulDataLoader),
    "torchdata, stream": lambda: loader(Stream(), StatefulDataLoader),
    "torchdata, buffer": lambda: loader(SavedShuffleBuffer(), StatefulDataLoader),
    "ours": lambda: augmented(kind=OurLoader),
    "ours, wrapped": lambda: Wrapped(augmented(kind=OurLoader)),
    "ours, generator=": lambda: augmented(kind=OurLoader, generator=torch.Generator()),
    "ours, lazy sampler": lambda: augmented(kind=OurLoader, sampler=LazySampler()),
    "ours, shuffle buffer": lambda: loader(ShuffleBuffer(augment=True), OurLoader),
    "ours, saved buffer": lambda: loader(SavedShuffleBuffer(), OurLoader),
}
WITH_WORKERS = {
    "augmented": lambda: augmented(num_workers=2),
    "generator=": lambda: augmented(num_workers=2, generator=torch.Generator().manual_seed(3)),
    "persistent": lambda: loader(Samples(), num_workers=2, persistent_workers=True),
    "stream": lambda: loader(Stream(augment=True), num_workers=2),
    "torchdata": lambda: loader(Samples(), StatefulDataLoader, num_workers=2),
    "torchdata, augmented": lambda: augmented(kind=StatefulDataLoader, num_workers=2),
    "torchdata, persistent": lambda: loader(
        Samples(), StatefulDataLoader, num_workers=1, persistent_workers=True
    ),
    "ours": lambda: augmented(kind=OurLoader, num_workers=2),
    "ours, persistent": lambda: augmented(kind=OurLoader, num_workers=2, persistent_workers=True),
    "sampler's own order": lambda: loader(Samples(), sampler=RotatingSampler(), num_workers=1),
    "ours, own generator": lambda: loader(OwnGenerator(), OurLoader, num_workers=2),
}


def resumed(make_data, out, stops, prepare=lambda job: None, **limits):
    """Each attempt but the first has another seed, so that nothing is right by luck."""
    for number, stop in enumerate([*stops, None]):
        job = Job(make_data, out, trigger=(stop or 1000, "iteration"), seed=number)
        prepare(job)
        if stop is not None:
            job.run_until(stop, **limits)
    weights = job.run(**limits)
    assert job.steps == job.trainer.state.iteration - stops[-1]
    return weights


@pytest.mark.parametrize("kind", WITHOUT_WORKERS)
def test_without_workers_every_iteration_is_a_place_to_resume(tmp_path, kind):
    make_data = WITHOUT_WORKERS[kind]
    expected = Job(make_data).plain_loop(3)
    for stops in [*([stop] for stop in range(1, 9)), range(1, 12)]:
        out = tmp_path / str(stops)
        assert resumed(make_data, out, stops, max_epochs=3) == expected, stops


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_with_workers_a_resume_is_exact(tmp_path, kind):
    expected = Job(WITH_WORKERS[kind]).plain_loop(3)
    assert resumed(WITH_WORKERS[kind], tmp_path, [2, 4, 7, 8], max_epochs=3) == expected


@pytest.mark.parametrize("epoch_length", [3, 6])
@pytest.mark.parametrize("kind", ["list", "augmented", "stream", "torchdata", "ours"])
def test_an_epoch_need_not_be_a_pass(tmp_path, kind, epoch_length):
    make_data, limits = WITHOUT_WORKERS[kind], {"max_iters": 12, "epoch_length": epoch_length}
    expected = Job(make_data).run(**limits)
    if kind != "ours":  # Its order follows the engine's epochs.
        assert expected == Job(make_data).plain_loop(3)
    for stop in range(1, 10):
        assert resumed(make_data, tmp_path / str(stop), [stop], **limits) == expected, stop


def test_a_generator_is_read_again_up_to_its_place(tmp_path):
    def make_data():
        rng = random.Random(1)
        return (sample(index, rng.random())[None] for index in range(1000))

    def cut_epoch(job):
        job.trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=2), job.trainer.terminate_epoch
        )

    unbroken = Job(make_data)
    cut_epoch(unbroken)
    limits = {"max_epochs": 3, "epoch_length": 4}
    expected = unbroken.run(**limits)
    assert resumed(make_data, tmp_path, [1, 2, 4, 6], cut_epoch, **limits) == expected


def test_a_run_without_data_resumes(tmp_path):
    draws = []
    for limit in (3, 8):
        torch.manual_seed(0)
        trainer = Engine(lambda batch: draws.append(torch.rand(()).item()), out=tmp_path)
        trainer.extend(Checkpoint({}))
        trainer.run(max_iters=limit, epoch_length=5)
    torch.manual_seed(0)
    assert draws == [torch.rand(()).item() for _ in range(8)]


@pytest.mark.parametrize("kind", [DistributedSampler, StatefulDistributedSampler])
@pytest.mark.parametrize("loader_kind", [DataLoader, OurLoader])
def test_a_sampler_keeps_the_epoch_that_the_user_gave_it(tmp_path, kind, loader_kind):
    def make_data():
        return loader(Samples(), loader_kind, sampler=kind(range(10), num_replicas=1, rank=0))

    def prepare(job):
        @job.trainer.on(Events.EPOCH_STARTED)
        def tell(engine):
            job.data.sampler.set_epoch(10 * engine.state.epoch)

    unbroken = Job(make_data)
    prepare(unbroken)
    expected = unbroken.run(max_epochs=3)
    assert expected != Job(make_data).run(max_epochs=3)
    for stop in (2, 4, 6, 8):
        assert resumed(make_data, tmp_path / str(stop), [stop], prepare, max_epochs=3) == expected


def test_a_handler_may_draw_between_iter_and_the_first_batch(tmp_path):
    def prepare(job):
        job.trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: torch.rand(1))

    unbroken = Job(augmented)
    prepare(unbroken)
    expected = unbroken.run(max_epochs=2)
    assert resumed(augmented, tmp_path, [2, 5], prepare, max_epochs=2) == expected


def test_a_generator_that_is_named_is_followed_through_the_pass(tmp_path):
    def script(out):
        job = Job(lambda: loader(HiddenGenerator()))
        job.trainer = Engine(job.step, out=out)
        objects = {"model": job.model, "optimizer": job.optimizer, "rng": job.data.dataset.rng()}
        job.trainer.extend(Checkpoint(objects, trigger=(1, "iteration")))
        return job

    script(tmp_path).run_until(7, max_epochs=3)
    assert script(tmp_path).run(max_epochs=3) == script(tmp_path / "plain").plain_loop(3)


INEXACT = {
    "persistent": (
        lambda: augmented(num_workers=1, persistent_workers=True),
        "persistent workers.*stoker.data.DataLoader",
        [4, 6],
    ),
    "shuffle buffer": (lambda: loader(ShuffleBuffer()), "shuffle buffer.*stoker.data", [2, 7]),
    "lazy sampler": (lambda: augmented(sampler=LazySampler()), "lazy sampler", [3, 6]),
    "hidden generator": (lambda: loader(HiddenGenerator()), "state_dict", [2, 4, 5, 8]),
    "ours, hidden generator": (
        lambda: loader(HiddenGenerator(), OurLoader, num_workers=1),
        "state_dict",
        [3],
    ),
    "endless loop": (
        lambda: (batch for data in [augmented()] * 9 for batch in data),
        "pass a DataLoader itself",
        [6],
    ),
}


@pytest.mark.filterwarnings("ignore:the run changes state", "ignore:.*the run had changed values")
@pytest.mark.parametrize("kind", INEXACT)
def test_a_resume_that_cannot_be_exact_goes_on_and_names_the_fix(tmp_path, kind):
    make_data, message, stops = INEXACT[kind]
    limits = {"max_epochs": 3, "epoch_length": 4}
    expected = Job(make_data).run(**limits)
    for stop in stops:
        with pytest.warns(UserWarning, match=f"may not be exact.*{message}"):
            assert resumed(make_data, tmp_path / str(stop), [stop], **limits) != expected


@pytest.mark.parametrize("kind", ["shuffle buffer", "lazy sampler", "hidden generator"])
def test_no_resume_is_wrong_in_silence(tmp_path, kind):
    make_data = INEXACT[kind][0]
    expected = Job(make_data).plain_loop(3)
    for stop in range(1, 12):
        with warnings.catch_warnings(record=True, action="always") as caught:
            weights = resumed(make_data, tmp_path / str(stop), [stop], max_epochs=3)
        assert weights == expected or caught, stop


def test_a_batch_of_the_users_own_class_is_checked_too(tmp_path):
    def make_data():
        return loader(HiddenGenerator(), collate_fn=lambda samples: Wrapped(torch.stack(samples)))

    def unwrap(job):
        job.trainer.add_event_handler(
            Events.GET_BATCH_COMPLETED, lambda e: setattr(e.state, "batch", e.state.batch.inner)
        )

    with pytest.warns(UserWarning) as caught:
        resumed(make_data, tmp_path, [3], unwrap)
    assert any("did not give the same batch" in str(each.message) for each in caught)


def test_batches_out_of_order_are_warned_about(tmp_path):
    with pytest.warns(UserWarning, match="in_order=False"):
        resumed(lambda: augmented(num_workers=2, in_order=False), tmp_path, [2])


def test_a_list_that_a_handler_shuffles_is_restored(tmp_path):
    def prepare(job):
        job.trainer.add_event_handler(Events.EPOCH_STARTED, random.shuffle, job.data)

    prepare(unbroken := Job(batch_list))
    expected = unbroken.run(max_epochs=3)
    assert resumed(batch_list, tmp_path, [2, 4, 7], prepare, max_epochs=3) == expected


def test_a_split_that_is_not_seeded_is_warned_about(tmp_path):
    with pytest.warns(UserWarning, match="Seed whatever builds or splits it"):
        resumed(lambda: loader(Subset(Samples(99), random.sample(range(99), 10))), tmp_path, [2])


def test_set_data_is_warned_about(tmp_path):
    def prepare(job):
        job.trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=1), job.trainer.set_data, batch_list()
        )

    with pytest.warns(UserWarning, match="set_data"):
        resumed(augmented, tmp_path, [2], prepare, max_epochs=2)


def test_another_num_workers_is_named_unless_the_loader_is_ours(tmp_path):
    Job(augmented, tmp_path / "torch").run_until(2)
    with pytest.warns(UserWarning, match="num_workers, which was 0 and is now 1"):
        Job(lambda: augmented(num_workers=1), tmp_path / "torch").run()

    ours = WITHOUT_WORKERS["ours"]
    Job(ours, tmp_path).run_until(3, max_epochs=2)
    assert Job(WITH_WORKERS["ours"], tmp_path).run(max_epochs=2) == Job(ours).plain_loop(2)


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 5 + 10), (5, 1 + 2)])
def test_another_batch_size_names_both_and_trains_the_epochs_that_are_left(
    tmp_path, batch_size, steps
):
    Job(augmented, tmp_path).run_until(10, max_epochs=4)
    job = Job(lambda: DataLoader(Samples(), batch_size), tmp_path)
    with pytest.warns(UserWarning, match=f"batch size was 3 and is now {batch_size}"):
        job.run(max_epochs=4)
    assert (job.steps, job.trainer.state.epoch) == (steps, 4)


def test_a_stream_is_measured_again_for_another_batch_size(tmp_path):
    Job(lambda: DataLoader(Stream(), 3), tmp_path).run(max_epochs=2)
    job = Job(lambda: DataLoader(Stream(), 1), tmp_path)
    with pytest.warns(UserWarning, match="batch size was 3 and is now 1"):
        job.run(max_epochs=4)
    assert job.data.dataset.samples.loaded == [*range(10)] * 2


def test_our_loader_goes_on_with_the_runs_seed(tmp_path):
    Job(lambda: augmented(kind=OurLoader, seed=1), tmp_path).run_until(2)
    with pytest.warns(UserWarning, match="seed=2, but the run goes on with its own, 1"):
        weights = Job(lambda: augmented(kind=OurLoader, seed=2), tmp_path).run()
    assert weights == Job(lambda: augmented(kind=OurLoader, seed=1)).plain_loop(1)


class Logged(Dataset):
    """Notes in a file what it loads, in any process."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 90

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write("x")
        return sample(index % 9)


@pytest.mark.parametrize("stop", [25, 30])
@pytest.mark.parametrize(
    ("kind", "workers"), [(DataLoader, 0), (StatefulDataLoader, 0), (OurLoader, 0), (OurLoader, 2)]
)
def test_at_most_one_batch_is_loaded_again(tmp_path, kind, workers, stop):
    def make_data():
        return loader(Logged(tmp_path / "loads"), kind, num_workers=workers)

    Job(make_data, tmp_path, trigger=(stop, "iteration")).run_until(stop, max_epochs=2)
    (tmp_path / "loads").unlink()
    Job(make_data, tmp_path, trigger=(9, "epoch")).run(max_epochs=2)
    assert 0 <= (tmp_path / "loads").stat().st_size - 3 * (60 - stop) <= 3


def test_a_stream_that_knows_its_place_is_not_read_again(tmp_path):
    def make_data():
        return loader(SavedShuffleBuffer(90))

    Job(make_data, tmp_path, trigger=(25, "iteration")).run_until(25)
    job = Job(make_data, tmp_path)
    job.run()
    assert len(job.data.dataset.samples.loaded) == 3 * (5 + 1)


def test_a_long_replay_says_so_and_names_the_loader_that_skips(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(replay, "_LONG_SECONDS", 0.05)

    def slowly(samples):
        time.sleep(0.05)
        return torch.stack(samples)

    resumed(lambda: augmented(num_workers=1, collate_fn=slowly), tmp_path, [3])
    assert "Loading 3 batches again, to resume after them. stoker.data.DataLoader" in (
        capsys.readouterr().err
    )


def test_an_error_in_the_data_that_a_handler_takes_does_not_end_the_pass(tmp_path):
    class Flawed(Samples):
        def __getitem__(self, index):
            if index == 1:
                raise ValueError("unreadable")
            return super().__getitem__(index)

    def run(out):
        job = Job(lambda: DataLoader(Flawed()), out)
        job.trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)
        return job.run(max_epochs=2), job.data.dataset.loaded

    assert run(tmp_path) == run(None)


class Forgetful(Stream):
    """Its state leaves out its buffer, except in the first batches, and stays for later passes."""

    def __init__(self):
        super().__init__(60)
        self.start = self.position = 0

    def __iter__(self):
        buffer, rng = [], random.Random(0)
        for position in range(self.start + 1, 61):
            self.position = position
            buffer.append(self.position)
            if self.position < 9 or len(buffer) == 9:
                yield sample(
                    buffer.pop(rng.randrange(len(buffer)) if self.position > 8 else 0) % 11
                )
        yield from (sample(index % 11) for index in buffer)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_state_that_brings_back_only_early_batches_is_not_trusted(tmp_path, kind):
    expected = Job(lambda: loader(Forgetful(), kind)).plain_loop(2)
    for stop in (2, 3, 11, 20, 23):
        out = tmp_path / str(stop)
        assert resumed(lambda: loader(Forgetful(), kind), out, [stop], max_epochs=2) == expected


@pytest.mark.parametrize("shuffles", [True, False])
def test_a_hugging_face_stream_gives_every_sample_once_in_each_epoch(tmp_path, shuffles):
    import datasets

    def run(out, stop=None):
        stream = datasets.Dataset.from_dict({"id": range(2200)}).to_iterable_dataset()
        stream = stream.shuffle(seed=0, buffer_size=1000) if shuffles else stream
        trainer = Engine(lambda batch: trainer.state.seen.extend(batch["id"].tolist()), out=out)
        trainer.state.seen = []
        trainer.extend(checkpoint := Checkpoint({}))
        # By a handler, so that the save is not foreseen.
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop or 999), checkpoint.__call__)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=(stop or 999) + 1), kill)
        with suppress(Killed):
            trainer.run(DataLoader(stream, 100), max_epochs=2)
        return trainer.state.seen, trainer.state.epoch_length

    expected = run(tmp_path / "unbroken")
    assert sorted(expected[0]) == sorted([*range(2200)] * 2)
    for stop in (3, 13, 30):
        run(tmp_path / str(stop), stop)
        assert run(tmp_path / str(stop)) == expected, stop
