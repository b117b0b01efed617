"""What has not changed is written once, and a run goes on if that one copy is damaged."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Killed, checkpoints_in, kill
from parts import column, echo, idle, read_rows
from stored_job import results_in, script

from stoker import Events, load_checkpoint, read_log
from stoker.extensions import Checkpoint, LogReport
from stoker.storage import blocks, tables


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return script(out)[1](), results_in(out)


def bytes_in(folder):
    """As `du` counts them: a file with several names once."""
    found = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in found}.values())


def flip_a_bit(path):
    """In place, so that it shows under each of the file's names."""
    with open(path, "r+b") as file:
        file.seek(100)
        byte = file.read(1)[0]
        file.seek(100)
        file.write(bytes([byte ^ 1]))


def counting(out, killed_at=10**6, length=1000):
    trainer = echo(out=out)
    trainer.extend(
        LogReport(trigger=(1, "iteration")), Checkpoint({}, trigger=(200, "iteration"), keep=None)
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), kill)
    trainer.run(range(length))


@pytest.mark.parametrize("background", [False, True])
def test_frozen_weights_take_their_room_once_also_after_a_resume(tmp_path, background):
    for epochs in (3, 6):
        torch.manual_seed(0)
        frozen, head, trainer = torch.randn(2**21), torch.zeros(4000), idle(out=tmp_path)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, head.add_, 1)
        trainer.extend(Checkpoint({"all": [frozen, head]}, keep=None, background=background))
        trainer.run([0], max_epochs=epochs)
    assert frozen.nbytes < bytes_in(tmp_path) < 1.05 * frozen.nbytes
    for number, name in enumerate(checkpoints_in(tmp_path), 1):
        saved = load_checkpoint(tmp_path / "checkpoints" / name)["all"]
        assert saved[0].equal(frozen) and saved[1][0] == number
    assert number == 6


def test_one_changed_value_is_saved_though_torch_has_not_seen_it(tmp_path):
    weights, trainer = torch.zeros(2**20), idle(out=tmp_path)
    view = weights.numpy()

    @trainer.on(Events.EPOCH_STARTED(once=2))
    def change():
        view[654_321] = 1

    trainer.extend(Checkpoint({"weights": weights}))
    trainer.run([0], max_epochs=2)
    assert weights._version == 0
    assert load_checkpoint(tmp_path)["weights"].nonzero().tolist() == [[654_321]]


def test_weights_that_are_unfrozen_leave_no_dead_bytes_behind(tmp_path):
    layers = {str(number): torch.full([2**16], float(number)) for number in range(8)}
    trainer = idle(out=tmp_path)

    @trainer.on(Events.EPOCH_STARTED)
    def train_one_more(engine):
        for layer in list(layers.values())[: engine.state.epoch]:
            layer += 10

    trainer.extend(Checkpoint(layers, keep=1))
    trainer.run([0], max_epochs=7)
    assert bytes_in(tmp_path) < 1.2 * 8 * 2**18
    assert [saved[0] for saved in load_checkpoint(tmp_path).values()] == [
        number + 10 * (7 - number) for number in range(8)
    ]


def test_a_tensor_that_another_thread_writes_into_is_saved_from_a_copy(tmp_path, monkeypatch):
    weights, write = torch.zeros(2**14), blocks.NewFile.write

    def write_while_it_changes(*arguments):
        weights.add_(1)
        write(*arguments)

    monkeypatch.setattr(blocks.NewFile, "write", write_while_it_changes)
    trainer = idle(out=tmp_path)
    trainer.extend(Checkpoint({"weights": weights}))
    trainer.run([0])
    assert 0 < load_checkpoint(tmp_path)["weights"].unique().item() < weights[0]


def test_earlier_rows_and_the_best_model_take_their_room_once(tmp_path):
    counting(tmp_path / "rows", length=6000)
    assert len(checkpoints_in(tmp_path / "rows")) == 30
    assert bytes_in(tmp_path / "rows/checkpoints") < 4 * (tmp_path / "rows/log").stat().st_size

    script(tmp_path / "best", trigger=(1, "iteration"), keep=None)[1]()
    second, third = (tmp_path / "best/checkpoints").glob("*-iteration-[23]/files-*.bin")
    assert second.samefile(third)


@pytest.mark.parametrize("part", ["", "checkpoints", "checkpoints/000003-iteration-3"])
def test_a_copy_loads_and_goes_on_without_the_original(tmp_path, expected, part):
    run, copy = tmp_path / "run", tmp_path / "copy"
    script(run, killed_at=4, trigger=(1, "iteration"), keep=2)[1]()
    model = load_checkpoint(run)["model"]
    shutil.copytree(run / part, copy / part)
    shutil.rmtree(run)
    assert all(map(torch.equal, load_checkpoint(copy / part)["model"].values(), model.values()))
    trainer, go_on = script(copy, trigger=(1, "iteration"))
    assert go_on() == expected[0] and trainer.run_record.start == "resumed"
    assert column(read_rows(copy / "log"), "loss") == column(expected[1]["log"], "loss")
    assert (copy / "best.pt").exists()


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"")])
def test_damaged_frozen_weights_are_repaired_from_the_scripts_own(tmp_path, expected, damage):
    script(tmp_path, killed_at=4, trigger=(1, "iteration"), keep=2)[1]()
    older, newer = tmp_path.glob("checkpoints/*/objects-*.bin")
    assert older.samefile(newer)
    damage(newer)
    with pytest.warns(UserWarning, match="repaired from the script's own tensors"):
        weights = script(tmp_path, trigger=(1, "iteration"))[1]()
    assert (weights, results_in(tmp_path)) == expected
    assert load_checkpoint(tmp_path)["model"]["0.weight"].numpy().tobytes() == weights["0.weight"]


def test_other_weights_repair_nothing(tmp_path):
    def train(seed, epochs):
        trainer = idle(out=tmp_path)
        frozen = torch.randn(2**14, generator=torch.Generator().manual_seed(seed))
        trainer.extend(Checkpoint({"frozen": frozen}))
        trainer.run([0], max_epochs=epochs)

    train(seed=0, epochs=2)
    flip_a_bit(next(tmp_path.glob("checkpoints/*/objects-*.bin")))
    with pytest.raises(RuntimeError, match="every checkpoint in .* is damaged"):
        train(seed=1, epochs=3)


def test_damaged_rows_are_repaired_from_the_log(tmp_path):
    counting(tmp_path)
    newest = tmp_path / "checkpoints" / checkpoints_in(tmp_path)[-1]
    flip_a_bit(
        newest / json.loads((newest / "manifest.json").read_text())["logs"]["log"]["files"][0]
    )
    trainer = echo(out=tmp_path)
    trainer.extend(LogReport(trigger=(1, "iteration")), Checkpoint({}))
    with pytest.warns(UserWarning, match="repaired from the log"):
        trainer.run(range(1000), max_epochs=2)
    assert column(read_log(tmp_path), "loss") == 2 * list(range(1000))


def test_a_log_that_lags_is_read_and_rebuilt_from_the_checkpoint(tmp_path):
    with pytest.raises(Killed):
        counting(tmp_path, killed_at=900)
    first_rows = (tmp_path / "log").read_text().split(",\n")[:5]
    (tmp_path / "log").write_text(",\n".join(first_rows) + "\n]\n")
    assert column(read_log(tmp_path), "loss") == list(range(800))
    counting(tmp_path)
    assert column(read_rows(tmp_path / "log"), "loss") == list(range(1000))


@settings(max_examples=25)
@given(st.lists(st.integers(-40, 150), max_size=25))
def test_a_table_gives_back_its_rows_however_they_grew_and_shrank(changes):
    table, rows, count = tables.Table(), [], 0
    for change in changes:
        del rows[max(len(rows) + change, 0) :]
        rows += [{"n": (count := count + 1), "text": "a\nb" * 40} for _ in range(change)]
        snapshot = table.snapshot(rows)
        assert snapshot.tolist() == rows
        (restored := tables.Table()).restore(snapshot.tolist(), snapshot.ends)
        assert restored.snapshot(rows).tolist() == rows


@pytest.mark.parametrize("value", [(1, 2), {1: "a"}, b"bytes", [[torch.ones(1)]]])
def test_a_table_declines_rows_that_json_would_change(value):
    assert tables.Table().snapshot([{"plain": [1.5, None]}, {"other": value}]) is None
