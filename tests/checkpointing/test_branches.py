"""Branches, checkpoints that stay, the best model that belongs to them, and the two events."""

import json
import shutil
from contextlib import suppress
from functools import partial

import pytest
import torch
from jobs import Killed, bits, checkpoints_in, contents_of
from parts import ROOT, echo, idle, read_rows, timeless
from scripts import script
from torch import nn

from stoker import Engine, Events, load_checkpoint, report, sinks
from stoker.extensions import Checkpoint, EarlyStopping, KeepBest, LogReport


def logged(s):
    s.extensions += [KeepBest(s.model, minimize="loss"), LogReport(to=sinks.CSV(keys="loss"))]


def results(out):
    best = {name: value.tolist() for name, value in torch.load(out / "best.pt").items()}
    weights = {name: value.tolist() for name, value in load_checkpoint(out)["model"].items()}
    return weights, best, timeless(read_rows(out / "log")), (out / "log.csv").read_text()


def record_of(out):
    return json.loads((out / "run.json").read_text())


def iterations_in(out):
    return [int(name.split("-")[-1]) for name in checkpoints_in(out)]


@pytest.mark.parametrize("source", ["the run", 6, 8, "a URL", "a checkpoint's URL"])
def test_an_unchanged_branch_ends_as_its_parent_did(tmp_path, source):
    parent, branch = tmp_path / "parent", tmp_path / "branch"
    script(parent, logged, keep=None)
    at = {n: next(parent.glob(f"checkpoints/*-{n}")) for n in (6, 8)}
    others = {"the run": parent, "a URL": parent.as_uri(), "a checkpoint's URL": at[6].as_uri()}
    before = contents_of(parent), record_of(parent)
    script(branch, logged, start_from=(at | others)[source])
    assert results(branch) == results(parent)
    assert (contents_of(parent), record_of(parent)) == before
    assert record_of(branch)["parent"]["id"] == record_of(parent)["id"] != record_of(branch)["id"]
    assert [path.name for path in branch.glob(".parent*")] == []


def test_a_branch_applies_its_changes_and_resumes_by_itself(tmp_path):
    def slower(s):
        logged(s)
        s.optimizer.param_groups[0]["lr"] = 0.001

    def by_hand(s):
        logged(s)
        groups = lambda optimizer=s.optimizer: optimizer.param_groups  # noqa: E731
        s.on(Events.EPOCH_STARTED(once=2))(lambda: groups()[0].update(lr=0.001))

    parent, branch = tmp_path / "parent", tmp_path / "branch"
    script(parent, logged, epochs=1, config={"lr": 0.05})
    script(branch, slower, stop=6, config={"lr": 0.001}, start_from=parent)
    shutil.rmtree(parent)
    script(branch, slower, config={"lr": 0.001}, start_from=parent)
    script(tmp_path / "by hand", by_hand)
    assert results(branch) == results(tmp_path / "by hand")
    first, second = record_of(branch)["starts"]
    assert (first["iteration"], second["iteration"], second["changes"]) == (4, 6, [])
    assert first["changes"][0] == "lr was 0.05, and is now 0.001"


def test_a_branch_of_a_run_that_stopped_early_stops_there(tmp_path):
    def setup(s):
        logged(s)
        s.extensions.append(EarlyStopping(minimize="loss", patience=1, min_delta=9))

    script(tmp_path / "parent", setup, epochs=9)
    script(tmp_path / "branch", setup, epochs=9, start_from=tmp_path / "parent")
    assert results(tmp_path / "branch") == results(tmp_path / "parent")
    assert record_of(tmp_path / "branch")["status"] == "stopped"


def test_a_released_run_can_be_branched_with_its_best_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/compatibility")
    import released_job

    parent = ROOT / "tests/fixtures/format-1/single-finished"
    with_parent = lambda *args, **kwargs: Checkpoint(*args, **kwargs, start_from=parent)  # noqa: E731
    monkeypatch.setattr(released_job.extensions, "Checkpoint", with_parent)
    released_job.run(tmp_path, "single")
    assert (tmp_path / "best.pt").read_bytes() == (parent / "best.pt").read_bytes()
    assert timeless(read_rows(tmp_path / "log")) == timeless(read_rows(parent / "log"))


def test_a_branch_of_an_unfinished_released_run_says_that_it_has_no_best_model(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "tests/compatibility")
    import released_job

    with_parent = partial(Checkpoint, start_from=ROOT / "tests/fixtures/format-1/single-stopped")
    monkeypatch.setattr(released_job.extensions, "Checkpoint", with_parent)
    with pytest.warns(UserWarning, match="does not hold best.pt.*Copy it from the parent's folder"):
        released_job.run(tmp_path, "single")


def test_a_source_that_cannot_be_used_is_explained(tmp_path):
    script(tmp_path / "parent", epochs=2)
    with pytest.raises(FileNotFoundError, match="typo does not exist. Give start_from="):
        script(tmp_path / "a", start_from=tmp_path / "typo")
    with pytest.raises(ValueError, match="past max_epochs=1.*load_checkpoint"):
        script(tmp_path / "b", epochs=1, start_from=tmp_path / "parent")
    script(tmp_path / "c", epochs=1)
    with pytest.warns(UserWarning, match="start_from= is not used"):
        script(tmp_path / "c", start_from=tmp_path / "parent")


@pytest.mark.parametrize(
    ("options", "problem", "message"),
    [
        ({"keep_every": 5}, ValueError, r'keep_every= .*\(n, "epoch"\)'),
        ({"start_from": 5}, TypeError, "start_from= is 5"),
        ({"allow_changes": 1}, TypeError, "allow_changes= is 1, not True, or keys"),
        ({"ignore": [len]}, TypeError, "ignore= is"),
    ],
)
def test_the_arguments_are_checked_at_once(options, problem, message):
    with pytest.raises(problem, match=message):
        Checkpoint({}, **options)


@pytest.mark.parametrize("background", [False, True])
def test_no_later_run_prunes_what_was_kept_for_good(tmp_path, background):
    def run(epochs, **options):
        trainer = idle(out=tmp_path)
        trainer.extend(Checkpoint({}, background=background, **options))
        trainer.run(range(2), max_epochs=epochs)
        return iterations_in(tmp_path)

    assert run(6, keep=1, keep_every=(3, "iteration")) == [3, 6, 9, 12]
    assert run(8, keep=None) == [3, 6, 9, 12, 14, 16]
    assert run(12) == [3, 6, 9, 12, 14, 16, 22, 24]


def with_best(out, losses, epochs, background=False, **options):
    """The bias tells which epoch `best.pt` is from. A loss of None is an error."""
    model = nn.Linear(1, 1)

    def step(engine, batch):
        nn.init.constant_(model.bias, engine.state.epoch)
        return 0 + losses[engine.state.epoch - 1]

    trainer = Engine(step, out=out)
    trainer.extend(KeepBest(model, minimize="loss", **options))
    if background is not None:
        trainer.extend(Checkpoint({"model": model}, trigger=(2, "epoch"), background=background))
    trainer.run([0], max_epochs=epochs)
    return torch.load(out / options.get("filename", "best.pt"))["bias"].item()


@pytest.mark.parametrize("background", [False, True])
def test_a_better_model_from_the_lost_stretch_is_taken_back(tmp_path, background):
    with pytest.raises(TypeError):
        with_best(tmp_path, [2, 3, 1, None], 4, background)
    assert torch.load(tmp_path / "best.pt")["bias"] == 3
    assert with_best(tmp_path, [2, 3, 4, 5], 4, background) == 1
    assert not (tmp_path / "earlier").exists()


@pytest.mark.parametrize("epochs", [2, 4], ids=["finished", "extended"])
def test_the_best_model_comes_back_after_a_trial_and_with_the_checkpoints_alone(tmp_path, epochs):
    with_best(tmp_path / "a", [2, 3], 2)
    shutil.copytree(tmp_path / "a/checkpoints", tmp_path / "b/checkpoints")
    assert with_best(tmp_path / "a", [9, 9, 0], 3, background=None) == 3
    assert with_best(tmp_path / "a", [2, 3, 4, 5], epochs) == 1
    assert torch.load(tmp_path / "a/earlier/2/best.pt")["bias"] == 3
    assert with_best(tmp_path / "b", [2, 3, 4, 5], epochs, filename="low.pt") == 1


def test_a_best_model_that_stays_is_stored_once_and_apart_from_the_users_file(tmp_path):
    with_best(tmp_path, [1, 2, 2, 2], 4)
    copies = list(tmp_path.glob("checkpoints/*/files-*"))
    inodes = {path.stat().st_ino for path in copies}
    assert (len(copies), len(inodes), (tmp_path / "best.pt").stat().st_ino in inodes) == (
        2,
        1,
        False,
    )
    copies[0].write_bytes(b"rot")
    (tmp_path / "best.pt").rename(tmp_path / "mine.pt")
    with (
        pytest.warns(UserWarning, match="is damaged, so best.pt"),
        pytest.raises(FileNotFoundError),
    ):
        with_best(tmp_path, [1, 2, 2, 2, 2], 5)
    assert iterations_in(tmp_path)[-1] == 5


@pytest.mark.parametrize("background", [False, True])
def test_saved_fires_once_for_each_whole_checkpoint_with_its_path(tmp_path, background):
    trainer, seen, calls = idle(out=tmp_path), [], []
    trainer.extend(Checkpoint({}, keep=1, background=background))

    @trainer.on(Checkpoint.SAVED)
    def note(engine, path):
        seen.append((engine is trainer, json.loads((path / "manifest.json").read_text())["epoch"]))

    for handler in (
        lambda: calls.append(None),
        lambda engine: calls.append(engine.state is not None),
    ):
        trainer.add_event_handler(Checkpoint.SAVED, handler)
    trainer.add_event_handler(Checkpoint.SAVED, lambda path: calls.append(path.parent.name))
    trainer.run([0], max_epochs=3)
    assert seen == [(True, 1), (True, 2), (True, 3)]
    assert calls == [None, True, "checkpoints"] * 3


def test_resumed_fires_after_everything_is_loaded_and_changes_no_result(tmp_path):
    seen = []

    def attempt(out, stop=None):
        s = script(out, logged, stop, epochs=None)
        state, log = s.state, s.extensions[1]

        @s.on(Checkpoint.RESUMED | Checkpoint.SAVED)
        def look(engine):
            report({"loss": torch.rand(())})
            if engine.last_event_name == Checkpoint.RESUMED:
                seen.append((state.iteration, len(log.log)))

        with suppress(Killed):
            s.trainer.run(s.data, max_epochs=3)
        return bits(s.model)

    attempt(tmp_path, stop=6)
    assert attempt(tmp_path) == bits(script(tmp_path / "plain", logged).model)
    assert results(tmp_path) == results(tmp_path / "plain")
    assert seen == [(6, 1)]


def test_a_branch_tells_its_sinks_its_own_id_and_config(tmp_path):
    class Tracker(sinks.Sink):
        def open(self, run, rows):
            self.run, self.rows = run, len(rows)

        def __call__(self, row):
            pass

    trackers = {}
    for name, parent in (("parent", None), ("branch", tmp_path / "parent")):
        trainer = echo(out=tmp_path / name, config={"name": name})
        trainer.extend(LogReport(to=trackers.setdefault(name, Tracker())))
        trainer.extend(Checkpoint({}, start_from=parent))
        trainer.run([1.0], max_epochs=2 if parent else 1)
    branch = trackers["branch"]
    assert (branch.run.config, branch.rows) == ({"name": "branch"}, 1)
    assert branch.run.id == record_of(tmp_path / "branch")["id"] != trackers["parent"].run.id


def test_a_script_of_stages_branches_from_a_later_one(tmp_path):
    def stages(out, **options):
        s = script(out, logged, epochs=None, keep=None, **options)
        s.trainer.run(s.data, max_epochs=1)
        s.optimizer.param_groups[0]["lr"] /= 2
        s.trainer.run(s.data, max_epochs=3)
        return results(out)

    expected = stages(tmp_path / "parent")
    source = next(tmp_path.glob("parent/checkpoints/*-6"))
    assert stages(tmp_path / "branch", start_from=source) == expected


def test_an_event_of_an_extension_that_is_not_attached_says_so():
    with pytest.raises(ValueError, match="SAVED .* attach the extension first"):
        idle().on(Checkpoint.SAVED)
