"""The best k, `restore=`, `save=` and `at_end=`, and the order in which a run ends."""

import os
import signal
import sys
from contextlib import suppress

import pytest
import torch
from jobs import Killed, kill
from parts import column, files_in, read_rows, timeless
from torch import nn

from stoker import Engine, Events, load_checkpoint, report
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ReduceOnPlateau,
    TimeLimit,
)

#        1  2  3  4  5  6  7  8  9  10 11 12
SCORES = [9, 5, 1, 7, 2, 3, 8, 4, 0, 6, 9, 2.5]


class Job:
    """The model's one weight counts iterations, and the loss is the score of that count."""

    def __init__(self, out, every=1, at_end=False, saves=True, folders=False, **options):
        model = self.model = nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.zero_()
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        self.trainer = Engine(lambda batch: model.weight.add_(1).sum(), out=out)

        def val_step(batch):
            return {"loss": SCORES[int(model.weight) - 1]}

        def save(folder):
            (folder / "part").mkdir()
            (folder / "part" / f"at-{int(model.weight)}").write_text("")
            torch.save({"weight": model.weight.clone()}, folder / "weights")

        options |= {"save": save} if folders else {}
        self.best = KeepBest(model, minimize="val/loss", **options)
        self.trainer.extend(
            Evaluate(model, val_step, [0], trigger=(every, "iteration"), at_end=at_end), self.best
        )
        if saves:
            objects = {"model": model, "optimizer": self.optimizer}
            self.trainer.extend(Checkpoint(objects, trigger=(4, "iteration")))

    def run(self, iterations, stop=None):
        if stop:
            self.trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
        with suppress(Killed):
            self.trainer.run(range(5), max_iters=iterations)
        return self


def models_in(out):
    """For each model's file, the iteration that it is from. Other files have None."""
    names = (name for name in files_in(out) if not name.startswith(("checkpoints", ".lock", "log")))
    return {
        name: int(torch.load(out / name)["weight"]) if (out / name).stat().st_size else None
        for name in names
    }


@pytest.mark.parametrize(
    ("filename", "expected"),
    [
        (None, {"best.pt": 9, "best-2.pt": 3, "best-3.pt": 5}),
        ("it_{iteration}.pt", {"it_9.pt": 9, "it_3.pt": 3, "it_5.pt": 5}),
        ("{epoch}/{x}.pt", {"2/{x}.pt": 9, "1/{x}.pt": 3, "1/{x}-2.pt": 5}),
        ("a[1].b.pt", {"a[1].b.pt": 9, "a[1].b-2.pt": 3, "a[1].b-3.pt": 5}),
    ],
)
def test_the_best_three_are_kept_and_listed_best_first(tmp_path, filename, expected):
    job = Job(tmp_path, keep=3, filename=filename, saves=False).run(12)
    assert models_in(tmp_path) == expected
    assert job.best.paths == [tmp_path / name for name in expected]
    assert job.best.best == 0 and job.model.weight == 12


def test_of_equal_values_the_earlier_is_better_and_nan_is_never_kept(tmp_path):
    model = nn.Linear(1, 1)
    trainer = Engine(lambda batch: {"score": batch}, out=tmp_path)
    options = {"keep": 4, "filename": "{iteration}.pt", "trigger": (1, "iteration")}
    trainer.extend(best := KeepBest(model, maximize="score", **options))
    with pytest.warns(UserWarning, match="is NaN"):
        trainer.run([1.0, float("nan"), 2.0, 1.0])
    assert [path.name for path in best.paths] == ["3.pt", "1.pt", "4.pt"]


def test_safetensors_has_tied_weights_under_each_name(tmp_path):
    from safetensors.torch import load_file

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Conv2d(2, 2, 2))
    model[1].weight = model[0].weight
    model.to(memory_format=torch.channels_last)
    trainer = Engine(lambda batch: {"loss": 1.0}, out=tmp_path)
    trainer.extend(KeepBest(model, minimize="loss", filename="best_{epoch}.safetensors"))
    trainer.run([0], max_epochs=2)
    assert files_in(tmp_path) == ["best_1.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "best_1.safetensors"), dict(model.state_dict()))


def test_save_writes_folders_and_one_that_fails_leaves_the_earlier_whole(tmp_path):
    job = Job(tmp_path, keep=2, folders=True, saves=False).run(5)
    expected = {"best/weights": 3, "best-2/weights": 5}
    expected |= {"best/part/at-3": None, "best-2/part/at-5": None}
    assert models_in(tmp_path) == expected
    assert job.best.paths == [tmp_path / "best", tmp_path / "best-2"]

    def fail(folder):
        (folder / "half").write_text("")
        raise OSError("no room")

    job.best._save = fail
    with pytest.raises(OSError, match="no room"):
        job.run(12)
    assert models_in(tmp_path) == expected


@pytest.mark.parametrize(
    "options", [{}, {"filename": "{iteration}.pt"}, {"folders": True}], ids=str
)
def test_after_a_resume_the_files_are_as_they_were_at_the_save(tmp_path, options):
    options = options | {"keep": 5}
    at_save = Job(tmp_path / "short", saves=False, **options).run(4)
    Job(out := tmp_path / "run", **options).run(12, stop=8)
    assert models_in(out) != models_in(tmp_path / "short")
    resumed = Job(out, **options).run(12, stop=5)
    assert models_in(out) == models_in(tmp_path / "short")
    assert [path.name for path in resumed.best.paths] == [p.name for p in at_save.best.paths]
    Job(out, **options).run(12)
    Job(tmp_path / "unbroken", **options).run(12)
    assert models_in(out) == models_in(tmp_path / "unbroken")


@pytest.mark.parametrize("folders", [False, True])
def test_another_runs_models_are_set_aside_and_other_files_are_left(tmp_path, folders):
    Job(tmp_path, keep=3, folders=folders, saves=False).run(12)
    first = models_in(tmp_path)
    (tmp_path / "best-notes").write_text("")
    Job(tmp_path, keep=3, folders=folders, saves=False).run(1)
    own = {"best/weights": 1, "best/part/at-1": None} if folders else {"best.pt": 1}
    moved = {f"earlier/1/{name}": value for name, value in first.items()}
    assert models_in(tmp_path) == moved | own | {"best-notes": None}


def test_a_branch_and_a_run_at_a_url_have_their_best_folders(tmp_path, url, bucket):
    Job(url, keep=2, folders=True).run(12, stop=11)
    job = Job(url, keep=2, folders=True, restore=True).run(12)
    stored = [name.partition("/run/")[2] for name in bucket.find(url)]
    expected = ["best-2/part/at-3", "best-2/weights", "best/part/at-9", "best/weights"]
    assert sorted(name for name in stored if "best" in name) == expected
    assert job.model.weight == 9

    branch = Job(tmp_path, keep=2, folders=True, restore=True, saves=False)
    objects = {"model": branch.model, "optimizer": branch.optimizer}
    branch.trainer.extend(Checkpoint(objects, start_from=url))
    assert branch.run(12).model.weight == 9
    assert sorted(models_in(tmp_path)) == expected


@pytest.mark.parametrize("folders", [False, True])
def test_restore_comes_before_completed_and_needs_no_file(tmp_path, folders):
    job = Job(tmp_path, restore=True, folders=folders)
    test = Evaluate(job.model, lambda _: {"at": job.model.weight.sum()}, [0], name="test")
    job.trainer.extend(test, trigger=Events.COMPLETED(priority=float("inf")))

    @job.trainer.on(Events.ITERATION_COMPLETED(once=11))
    def spoil():
        (tmp_path / ("best/weights" if folders else "best.pt")).write_text("spoilt")

    assert job.run(12).trainer.state.metrics["test/at"] == 9
    assert load_checkpoint(tmp_path)["model"]["weight"] == 9


def test_restore_follows_an_early_stop_and_serves_a_best_from_before_it_was_asked_for(tmp_path):
    Job(tmp_path).run(12, stop=6)
    job = Job(tmp_path, restore=True)
    job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=7), job.trainer.terminate)
    assert job.run(12).model.weight == 3


def test_a_model_from_before_the_format_was_changed_is_warned_about(tmp_path):
    from safetensors.torch import load_file

    Job(tmp_path).run(12, stop=6)
    with pytest.warns(UserWarning, match=r"best.safetensors was written by torch.save"):
        job = Job(tmp_path, filename="best.safetensors", restore=True).run(12)
    assert job.model.weight == load_file(tmp_path / "best.safetensors")["weight"] == 9


def test_a_run_ends_in_order(tmp_path):
    job, seen = Job(tmp_path, every=4, at_end=True, restore=True), []

    def note(name):
        seen.append((name, int(job.model.weight), job.best.best))

    job.trainer.listen(lambda *report: note("evaluated"), "val/loss")
    job.trainer.add_event_handler(Checkpoint.SAVED, lambda: note("saved"))
    job.trainer.add_event_handler(Events.COMPLETED, note, "completed")
    job.run(11)
    assert seen[-4:] == [
        ("evaluated", 11, 4),
        ("saved", 11, 4),
        ("completed", 8, 4),
        ("saved", 8, 4),
    ]


@pytest.mark.parametrize(
    ("iterations", "expected"), [(8, [4, 8]), (9, [4, 8, 9]), (10, [4, 8, 10])]
)
def test_at_end_evaluates_unless_it_just_has_and_the_last_row_sees_it(
    tmp_path, iterations, expected
):
    job = Job(tmp_path, every=4, at_end=True)
    job.trainer.extend(LogReport(trigger=(4, "iteration")))
    job.run(iterations)
    rows, scores = read_rows(tmp_path / "log"), [SCORES[at - 1] for at in expected]
    assert (column(rows, "iteration"), column(rows, "val/loss")) == (expected, scores)
    assert job.best.best == min(scores)


def test_a_monitor_with_a_trigger_sees_the_last_evaluation(tmp_path):
    assert Job(tmp_path, 4, at_end=True, trigger=(4, "iteration")).run(9).best.best == 0


def with_monitors(out, **options):
    job = Job(out, every=2, at_end=True, keep=2, **options)
    job.trainer.extend(
        ReduceOnPlateau(job.optimizer, minimize="val/loss", patience=1, factor=0.5),
        EarlyStopping(minimize="val/loss", patience=3),
        LogReport(trigger=(3, "iteration")),
    )

    @job.trainer.on(Events.ITERATION_STARTED)
    def echo(engine):
        report({"seen": engine.state.metrics.get("val/loss", -1)})

    return job


@pytest.mark.parametrize(
    "options",
    [{}, {"restore": True}, {"folders": True, "restore": True}, {"saves": False}, {"same": True}],
    ids=str,
)
def test_a_longer_run_takes_the_last_evaluation_and_the_restore_back(tmp_path, options):
    def outcome(job):
        out, rate = job.trainer.out, job.optimizer.param_groups[0]["lr"]
        state = job.trainer.state
        rows = timeless(read_rows(out / "log"))
        if "saves" in options:  # Without a checkpoint, a run that goes on begins a new epoch.
            rows, state.metrics = [row | {"epoch": 0} for row in rows], {}
        return models_in(out), rows, rate, int(job.model.weight), state.metrics, state.iteration

    options = dict(options)
    is_same_engine = options.pop("same", False) or "saves" in options
    expected = outcome(with_monitors(tmp_path / "unbroken", **options).run(12))
    assert expected[2] < 1
    for first in (3, 5, 7, 9, 10, 11):
        job = with_monitors(out := tmp_path / str(first), **options).run(first)
        assert job.best.best == min(SCORES[at - 1] for at in (*range(2, first, 2), first))
        job = job if is_same_engine else with_monitors(out, **options)
        assert outcome(job.run(12)) == expected, first


@pytest.mark.parametrize("how", ["signal", "interrupt", "time limit"])
@pytest.mark.parametrize("at", [7, 11])
def test_a_run_that_is_only_put_off_neither_evaluates_nor_restores(tmp_path, how, at):
    job, limit = Job(tmp_path, every=4, at_end=True, restore=True), TimeLimit(3600)
    job.trainer.extend(limit)
    action = {
        "signal": lambda: os.kill(os.getpid(), signal.SIGTERM),
        "interrupt": job.trainer.interrupt,
        "time limit": lambda: setattr(limit, "seconds", 0),
    }[how]
    job.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=at), action)
    with suppress(SystemExit):
        job.run(11)
    assert job.model.weight == at
    assert job.trainer.state.metrics["val/loss"] == SCORES[at // 4 * 4 - 1]
    if how != "interrupt":
        job = Job(tmp_path, every=4, at_end=True, restore=True)
        job.trainer.extend(TimeLimit(3600))
    assert job.run(11).model.weight == 8
    assert job.trainer.state.metrics["val/loss"] == SCORES[10]


def test_bad_arguments_are_refused(tmp_path):
    model = nn.Linear(1, 1)
    for options, message in [
        ({"keep": 0}, "keep= is 0"),
        ({"restore": "best"}, "not True or False"),
        ({"save": "folder"}, "not a function"),
        ({"save": lambda model, path: None}, "path of a folder alone"),
        ({"filename": 3}, "not a name such as"),
        ({"kep": 3}, "Did you mean 'keep'"),
        ({"model": [model, nn.ReLU()]}, "ModuleDict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            KeepBest(**{"model": model, "minimize": "loss"} | options)
    with pytest.raises(TypeError, match="at_end= is 1"):
        Evaluate(model, lambda batch: None, [0], at_end=1)
    job = Job(tmp_path, restore=True)
    with pytest.raises(ValueError, match="Leave restore= out of one"):
        job.trainer.extend(KeepBest(job.model, maximize="val/loss", filename="b.pt", restore=True))
    with pytest.raises(ValueError, match="has written no file"):
        Job(tmp_path, save=lambda folder: None).run(1)


def test_a_folder_from_before_restore_was_asked_for_is_named_and_not_loaded(tmp_path):
    Job(tmp_path, folders=True).run(12, stop=6)
    with pytest.warns(UserWarning, match="cannot restore the best model.*Load it from .*best"):
        job = Job(tmp_path, folders=True, restore=True).run(8)
    assert job.model.weight == 8


def test_safetensors_needs_its_package_and_a_state_of_tensors(monkeypatch):
    class Versioned(nn.Module):
        def get_extra_state(self):
            return {"version": 2}

    with pytest.raises(TypeError, match='_extra_state .* only tensors. Write filename="best.pt"'):
        KeepBest(Versioned(), minimize="loss", filename="best.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ModuleNotFoundError, match="pip install safetensors"):
        KeepBest(nn.ReLU(), minimize="loss", filename="best.safetensors")
