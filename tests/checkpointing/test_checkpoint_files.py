"""Checkpoints on the disk: damage, full disks, formats, and writing in the background."""

import collections
import errno
import json
import os
import pickle
import resource
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from jobs import Job, Samples, bits, checkpoints_in, contents_of, make_model
from parts import FullDisk, idle
from torch.utils.data import DataLoader

from stoker import Engine, Events, load_checkpoint
from stoker.checkpointing import serialization
from stoker.checkpointing.writer import Contents, Writer
from stoker.distributed.coordinator import Coordinator
from stoker.extensions import Checkpoint
from stoker.storage import blocks
from stoker.storage.checkpoints import Checkpoints

PARTS = ["manifest.json", "objects-*.pt", "rank-0-*.pt"]


def data():
    return DataLoader(Samples(augment=True), batch_size=3, shuffle=True)


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "flipped bit": lambda path: path.write_bytes(flip(path.read_bytes(), path.stat().st_size // 2)),
    "missing": os.unlink,
}


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save(out, epochs=1, background=False, **objects):
    trainer = idle(out=out)
    trainer.extend(Checkpoint(objects, background=background))
    trainer.run([0], max_epochs=epochs)


@pytest.mark.parametrize(
    ("part", "damage"),  # One without its manifest is unfinished.
    [(p, d) for p in PARTS for d in DAMAGES if (p, d) != ("manifest.json", "missing")],
)
def test_a_damaged_checkpoint_is_warned_about_and_the_one_before_is_used(tmp_path, part, damage):
    Job(data, tmp_path).run_until(3)
    (path,) = tmp_path.glob(f"checkpoints/000003-iteration-3/{part}")
    DAMAGES[damage](path)
    message = f"000003-iteration-3 is damaged: {path.name} .* Using 000002-iteration-2"
    with pytest.warns(UserWarning, match=message):
        assert load_checkpoint(tmp_path)["optimizer"]["state"][0]["step"] == 2
    job = Job(data, tmp_path)
    with pytest.warns(UserWarning, match=message):
        assert job.run() == Job(data).plain_loop(1)
    assert job.steps == 2
    assert checkpoints_in(tmp_path)[2:] == ["damaged-000003-iteration-3"]


def test_no_flipped_bit_in_a_manifest_goes_unnoticed(tmp_path):
    save(tmp_path)
    (manifest,) = tmp_path.rglob("manifest.json")
    content = manifest.read_bytes()
    for at in range(len(content)):
        manifest.write_bytes(flip(content, at))
        with pytest.raises(RuntimeError, match="damaged"):
            load_checkpoint(tmp_path)


def test_if_none_is_whole_the_run_stops_and_changes_nothing(tmp_path):
    Job(data, tmp_path).run_until(3)
    for path in tmp_path.rglob("objects-*.pt"):
        DAMAGES["flipped bit"](path)
    before, job = contents_of(tmp_path), Job(data, tmp_path)
    with pytest.raises(RuntimeError, match="every checkpoint .* is damaged.*start from zero"):
        job.run()
    assert (job.steps, contents_of(tmp_path)) == (0, before)


def test_a_newer_format_is_refused_with_both_versions(tmp_path):
    Job(data, tmp_path).run_until(3)
    path = tmp_path / "checkpoints/000003-iteration-3/manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3, "more": 1}))
    for attempt in (Job(data, tmp_path).run, lambda: load_checkpoint(tmp_path)):
        with pytest.raises(RuntimeError, match="has checkpoint format 3.*only up to format 2"):
            attempt()


def test_loading_runs_no_code_from_a_file_even_if_its_checksums_are_right(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    parts = {name: {"objects": {"model": Payload()}} for name in ("objects", "rank-0")}
    contents = Contents({"status": "running", "epoch": 1, "iteration": 1, "ranks": 1}, parts)
    writer = Writer(Checkpoints(tmp_path / "checkpoints"), keep=1)
    writer.add("000001-iteration-1", contents, Coordinator())
    for attempt in (Job(data, tmp_path).run, lambda: load_checkpoint(tmp_path)):
        with pytest.raises(RuntimeError, match="without running code") as caught:
            attempt()
        assert isinstance(caught.value.__cause__, pickle.UnpicklingError)
    assert not (tmp_path / "ran").exists()


def test_the_files_are_torchs_own_and_carry_the_version(tmp_path):
    job = Job(data, tmp_path)
    weights, model = job.run(), make_model()
    folder = tmp_path / "checkpoints" / checkpoints_in(tmp_path)[-1]
    paths = [path for part in (".stoker", *PARTS) for path in folder.glob(part)]
    assert sorted(folder.iterdir()) == paths
    loaded = [torch.load(path, weights_only=True) for path in paths[2:]]
    assert [each["format"] for each in loaded] == [2, 2]
    model.load_state_dict(loaded[0]["objects"]["model"])
    assert bits(model) == weights


def test_load_checkpoint_takes_a_run_or_one_checkpoint_and_explains_the_rest(tmp_path):
    Job(data, tmp_path).run()
    steps = [
        load_checkpoint(path)["optimizer"]["state"][0]["step"]
        for path in (
            str(tmp_path),
            tmp_path / "checkpoints",
            tmp_path / "checkpoints/000003-iteration-3",
        )
    ]
    assert steps == [4, 4, 3]
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        load_checkpoint(tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        load_checkpoint(tmp_path / "empty")
    with pytest.raises(
        NotADirectoryError, match="is a file. Give load_checkpoint the run's folder"
    ):
        load_checkpoint(next(tmp_path.rglob("objects-*.pt")))
    with pytest.raises(TypeError, match="not None"):
        load_checkpoint(idle().out)


def test_load_checkpoint_keeps_up_with_a_run_that_is_deleting_them(tmp_path):
    save(tmp_path, box=Box(0))
    trainer, box = idle(out=tmp_path), Box(0)
    trainer.extend(Checkpoint({"box": box}, keep=1))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, box.load_state_dict, trainer.live.epoch)
    thread = threading.Thread(target=trainer.run, args=([0], 60))
    thread.start()
    seen = []
    while thread.is_alive():
        seen.append(load_checkpoint(tmp_path)["box"])
    assert seen == sorted(seen)
    assert load_checkpoint(tmp_path)["box"] == 60


def test_the_users_files_among_the_checkpoints_are_left_alone(tmp_path):
    (tmp_path / "checkpoints/.partial").mkdir(parents=True)
    for name in ("mine.pt", "best-iteration-3.pt", ".partial/objects.pt"):
        (tmp_path / "checkpoints" / name).touch()
    save(tmp_path, epochs=3)
    assert checkpoints_in(tmp_path)[2:] == ["best-iteration-3.pt", "mine.pt"]


def test_an_older_one_is_deleted_only_once_the_new_one_is_synced_and_read_back(
    tmp_path, monkeypatch
):
    Job(data, tmp_path, keep=1).run_until(1)
    before, real_fsync = contents_of(tmp_path), os.fsync

    def fsync_and_rot(descriptor):
        os.pwrite(descriptor, b"?", 100)
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_and_rot)
    with pytest.raises(OSError, match="does not match its checksum, straight after it was written"):
        Job(data, tmp_path, keep=1).run()
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_named_and_leaves_older_checkpoints_and_nothing_else(
    tmp_path, monkeypatch, background
):
    Job(data, tmp_path).run_until(2, max_epochs=50)
    before = contents_of(tmp_path)

    def open_on_full_disk(path, mode, **options):
        is_full = path.name.startswith("rank-0") and "w" in mode
        return FullDisk() if is_full else open(path, mode, **options)

    monkeypatch.setattr(blocks, "open", open_on_full_disk, raising=False)
    job = Job(data, tmp_path, background=background)
    with pytest.raises(
        OSError, match="the disk is full.* at .*/rank-0-.*Earlier checkpoints are intact"
    ) as caught:
        job.run(max_epochs=50)
    assert caught.value.errno == errno.ENOSPC
    assert job.steps <= 2
    assert contents_of(tmp_path) == before
    assert len(checkpoints_in(tmp_path)) == 2


def test_a_write_that_fails_half_way_is_explained(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="could not save .*File too large"):
            save(tmp_path, weights=torch.zeros(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints_in(tmp_path) == []


@pytest.fixture
def gate(monkeypatch):
    """Holds back writes in the background until it is set."""
    event, real_add = threading.Event(), Writer.add

    def add(*arguments):
        assert threading.current_thread() is threading.main_thread() or event.wait(30)
        real_add(*arguments)

    monkeypatch.setattr(Writer, "add", add)
    return event


def test_in_the_background_training_goes_on_and_the_state_is_that_of_the_moment(tmp_path, gate):
    weights, box = torch.zeros(3), Box({"list": [], "array": np.zeros(2)})

    def step(engine, batch):
        weights.add_(1)
        box.state["list"].append(batch)
        box.state["array"] += 1
        if batch == 4:
            assert not (tmp_path / "checkpoints").exists()
            gate.set()
            raise ValueError("the run ends here")

    trainer = Engine(step, out=tmp_path)
    objects = {"weights": weights, "box": box}
    trainer.extend(Checkpoint(objects, trigger=Events.ITERATION_COMPLETED(once=2), background=True))
    with pytest.raises(ValueError, match="the run ends here"):
        trainer.run(range(9))
    saved = load_checkpoint(tmp_path)
    assert saved["weights"].tolist() == [2, 2, 2]
    assert (saved["box"]["list"], saved["box"]["array"].tolist()) == ([0, 1], [2, 2])


def test_a_failed_write_is_raised_in_the_loop_before_the_next_is_due(tmp_path, gate):
    def step(batch):
        if batch == 1:
            (tmp_path / "checkpoints").touch()  # A file where the folder should be.
            gate.set()
            (writer,) = (t for t in threading.enumerate() if t.name == "stoker-checkpoint")
            writer.join()

    trainer = Engine(step, out=tmp_path)
    trainer.extend(Checkpoint({}, trigger=Events.ITERATION_COMPLETED(once=1), background=True))
    with pytest.raises(OSError, match="could not save"):
        trainer.run(range(9))
    assert trainer.state.iteration == 2


def test_buffers_are_reused_and_tied_weights_stay_tied(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    written, real_add = [], Writer.add

    def add(writer, name, contents, *others):
        written.append(contents.parts["objects"]["objects"]["model"])
        real_add(writer, name, contents, *others)

    monkeypatch.setattr(Writer, "add", add)
    save(tmp_path, epochs=3, background=True, model=model)
    places = {state[f"{layer}.weight"].data_ptr() for state in written[:2] for layer in (0, 1)}
    assert len(places) == 1
    assert places != {model[0].weight.data_ptr()}


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.sets(st.integers(), max_size=1),
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
)
STATES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner).map(collections.OrderedDict)
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(STATES)
def test_plain_and_numpy_values_come_back_with_their_types(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "state.pt"
    torch.save(serialization.encode(state), path)
    with np.printoptions(floatmode="unique"):
        assert repr(serialization.decode(torch.load(path, weights_only=True))) == repr(state)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("n", [3, 100])  # Large ones are not left to torch.save.
def test_tensors_of_any_kind_come_back(tmp_path, background, n):
    square = torch.randn(n, n)
    state = {
        "sparse": torch.eye(n).to_sparse(),
        "square": square,
        "equal": square.clone(),
        "strided": square.T,
        "with gaps": square[::2, 1:],
        "a row": square[1],
        "one column": torch.randn(n * n, 2)[:, 1:],
        "channels last": torch.randn(n, 5, 2, 4).to(memory_format=torch.channels_last),
        "expanded": torch.ones(1).expand(n, n),
        "conjugate": (square + 2j).conj(),
        "negated": (square * 2j).conj().imag,
        "flags": square > 0,
        "with a graph": square.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(square.bfloat16()),
        "empty": torch.empty(0, 2),
    }
    save(tmp_path, epochs=2, background=background, box=Box(state))
    loaded = load_checkpoint(tmp_path / "checkpoints/000001-iteration-1")["box"]
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert isinstance(loaded["parameter"], torch.nn.Parameter)
    assert loaded["channels last"].stride() == state["channels last"].stride()
    assert loaded["square"].data_ptr() != loaded["equal"].data_ptr()


def test_a_tensor_on_rank_0s_own_gpu_goes_back_to_each_ranks_own(monkeypatch):
    """On a simulated machine with two, whose second is this process's."""

    def tag_of(index):
        device = torch.device("cuda", index)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False)
            patch.setattr(torch.Tensor, "device", device)
            return serialization.encode(torch.ones(1))[1]

    monkeypatch.setattr(serialization, "has_device", lambda device: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    assert (tag_of(1), tag_of(0)) == ("cuda", "cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("background", [False, True])
def test_a_run_on_a_gpu_resumes_with_its_random_stream_and_devices(tmp_path, background):
    def script(out):
        job, box = Job(lambda: [torch.ones(2, 3, device="cuda")] * 4), Box(torch.ones(1).cuda())
        job.optimizer = torch.optim.Adam(job.model.cuda().parameters())
        job.trainer = Engine(job.step, out=out)
        objects = {"model": job.model, "optimizer": job.optimizer, "box": box}
        job.trainer.extend(Checkpoint(objects, trigger=(1, "iteration"), background=background))
        return job, box

    expected = script(tmp_path / "unbroken")[0].run()
    script(tmp_path)[0].run_until(2)
    job, box = script(tmp_path)
    assert job.run() == expected
    assert box.state.is_cuda
    assert load_checkpoint(tmp_path)["box"].is_cpu
