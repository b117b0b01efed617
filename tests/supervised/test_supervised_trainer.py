"""`create_supervised_trainer`, against plain loops and Ignite's."""

import collections
import dataclasses
import functools
import gc
import inspect
import operator
import subprocess
import sys
import weakref

import ignite.engine
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.metrics import RunningAverage
from supervised_parts import (
    Unsized,
    assert_close,
    assert_same,
    batches,
    on_large_batches,
    parts,
    trainer_for,
    weights,
)
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence

import stoker
from stoker import Events, create_supervised_trainer
from stoker.extensions import Checkpoint, Evaluate, LogReport

FIVE = batches(4, 2, 5, 3, 1)
SINGLE = batches(4, 4, 4, 4, 4, 4, dtype=torch.float32)


@pytest.mark.parametrize("name", ["create_supervised_trainer", "create_supervised_evaluator"])
def test_ignites_arguments_come_first_and_in_its_order(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (stoker, ignite.engine))
    assert [n for n, p in ours.items() if p.kind is not p.KEYWORD_ONLY] == list(theirs)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_whole_groups_of_equal_batches_give_ignites_bits(steps):
    def run(create):
        model, optimizer = parts(torch.float32, lambda m: m.append(nn.Dropout()).eval())
        trainer = create(
            model,
            optimizer,
            mse_loss,
            "cpu",
            prepare_batch=lambda batch, device, non_blocking: (batch[0].to(device), -batch[1]),
            model_fn=lambda model, x: {"out": model(2 * x)},
            model_transform=operator.itemgetter("out"),
            output_transform=lambda x, y, y_pred, loss: (x, y, y_pred, loss),
            gradient_accumulation_steps=steps,
        )
        return model, trainer.run(SINGLE, max_epochs=2).output

    ours, theirs = run(create_supervised_trainer), run(ignite.engine.create_supervised_trainer)
    assert_same(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1])


def test_the_output_is_the_batchs_own_loss_without_its_graph():
    model, optimizer = parts()
    x, y = map(torch.cat, zip(*FIVE, strict=True))
    last, mean = mse_loss(model(FIVE[-1][0]), FIVE[-1][1]), mse_loss(model(x), y)
    trainer = trainer_for(model, optimizer, 5, lambda *pair: mse_loss(*pair).reshape(1))
    RunningAverage(output_transform=lambda loss: loss, alpha=1e-30).attach(trainer, "latest")
    state = trainer.run(FIVE)
    assert torch.equal(state.output, last)
    assert not state.output.requires_grad
    assert state.metrics == pytest.approx({"loss": mean.item(), "latest": last.item()})


def test_five_batches_accumulating_four_make_two_updates_in_each_epoch():
    model, optimizer = parts()
    trainer, stepped = trainer_for(model, optimizer, 4), []
    optimizer.register_step_post_hook(lambda *_: stepped.append(trainer.state.iteration))
    trainer.run(FIVE, max_epochs=2)
    assert stepped == [4, 5, 9, 10]
    assert_close(model, on_large_batches([FIVE[:4], FIVE[4:]] * 2))


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=9),
    st.integers(1, 5),
    st.sampled_from([list, Unsized]),
    st.sampled_from([None, 0.01]),
    st.sampled_from(
        [mse_loss, nn.MSELoss(reduction="sum"), functools.partial(mse_loss, reduction="sum")]
    ),
)
def test_accumulation_equals_the_large_batch(sizes, steps, kind, clip, loss_fn):
    data, (model, optimizer) = batches(*sizes), parts()
    trainer_for(model, optimizer, steps, loss_fn, clip_grad_norm=clip).run(kind(data), 2)
    groups = [data[start : start + steps] for start in range(0, len(data), steps)]
    assert_close(model, on_large_batches(groups * 2, loss_fn, clip))


def test_an_empty_batch_adds_nothing():
    data, (model, optimizer) = batches(0, 3, 0, 2), parts()
    assert trainer_for(model, optimizer, 4).run(data).metrics["loss"] > 0
    assert_close(model, on_large_batches([data]))


def test_evaluation_sees_the_update_that_ends_data_of_unknown_length():
    model, optimizer = parts()
    trainer = trainer_for(model, optimizer, 4)
    trainer.extend(Evaluate(model, lambda batch: {"sum": weights(model).sum()}, [0]))
    expected = weights(on_large_batches([FIVE[:4], FIVE[4:]])).sum().item()
    assert trainer.run(Unsized(FIVE)).metrics["val/sum"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    "event", [Events.ITERATION_COMPLETED(once=2), Events.ITERATION_STARTED(once=3)]
)
def test_terminate_epoch_ends_the_group(event, skip):
    model, optimizer = parts()
    trainer = trainer_for(model, optimizer, 4)
    trainer.add_event_handler(event, lambda engine: engine.terminate_epoch(skip))
    trainer.run(FIVE, max_epochs=2)
    assert_close(model, on_large_batches([FIVE[:2], FIVE[:4], FIVE[4:]]))


def test_a_higher_max_iters_fills_the_open_group():
    data, (model, optimizer) = batches(1, 2, 3, 4, 5, 6, 7, 8), parts()
    trainer, stream = trainer_for(model, optimizer, 4), iter(data)
    trainer.run(stream, max_iters=6)
    assert_close(model, on_large_batches([data[:4]]))
    trainer.run(stream, max_iters=8)
    assert_close(model, on_large_batches([data[:4], data[4:]]))


def test_a_fresh_run_drops_the_open_group():
    model, optimizer = parts()
    trainer = trainer_for(model, optimizer, 4)
    trainer.run(FIVE, max_iters=2)
    trainer.state.max_iters = None
    trainer.run(FIVE, max_epochs=1)
    assert_close(model, on_large_batches([FIVE[:4], FIVE[4:]]))


def test_a_backward_pass_that_fails_halfway_costs_its_group():
    model, optimizer = parts()
    trainer = trainer_for(model, optimizer, 4)

    def fail(gradient):
        if trainer.state.iteration == 3:
            raise MemoryError

    model[0].weight.register_hook(fail)
    trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)
    trainer.run(FIVE, max_epochs=2)  # The second epoch goes on with the broken pass.
    assert_close(model, on_large_batches([FIVE[3:] + FIVE[:2], FIVE[2:3]]))


def scaled_script(out, kind, crash_at=None, scaled=True, **limits):
    model, optimizer = parts(torch.float32)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2, enabled=scaled)
    options = {"amp_mode": torch.float16, "scaler": scaler, "clip_grad_norm": 0.5, "out": out}
    trainer = trainer_for(model, optimizer, 2, **options)
    trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}, trigger=(1, "iteration")))

    def data():
        for batch in batches(4, 2, 5, 3, 1, dtype=torch.float32):
            yield batch
            if trainer.state.iteration == crash_at:
                raise MemoryError

    class Data:
        __iter__ = staticmethod(data)

    trainer.run(Data() if kind == "unsized" else list(data()), **limits)
    return weights(model).tolist(), scaler.state_dict()


@pytest.mark.parametrize("stop", [1, 3, 5, 7, 8, 13])
def test_a_resume_has_the_scaler_and_the_open_group_unasked(stop, tmp_path):
    expected = scaled_script(tmp_path / "whole", "unsized", max_epochs=3)
    assert expected[1]["scale"] != 2.0**19
    assert expected[0] != weights(parts(torch.float32)[0]).tolist()
    with pytest.raises(MemoryError):
        scaled_script(tmp_path / "broken", "unsized", stop, max_epochs=3)
    assert scaled_script(tmp_path / "broken", "unsized", max_epochs=3) == expected


@pytest.mark.parametrize("kind", ["sized", "unsized"])
@pytest.mark.parametrize("stop", [3, 5, 11])
def test_a_saved_run_is_extended_from_inside_a_group(kind, stop, tmp_path):
    scaled_script(tmp_path / "extended", kind, max_iters=stop)
    extended = scaled_script(tmp_path / "extended", kind, max_iters=15)
    assert extended == scaled_script(tmp_path / "whole", kind, max_iters=15)


def test_scaled_gradients_are_not_resumed_without_their_scaler(tmp_path):
    scaled_script(tmp_path, "sized", max_iters=1)
    with pytest.raises(ValueError, match="saved with a gradient scaler, inside a group"):
        scaled_script(tmp_path, "sized", scaled=False, max_iters=4)


def test_an_optimizer_that_checkpoint_lacks_is_still_noticed(tmp_path):
    model, optimizer = parts()
    trainer = trainer_for(model, optimizer, out=tmp_path)
    trainer.extend(Checkpoint({"model": model}))
    with pytest.warns(UserWarning, match="was not given to Checkpoint"):
        trainer.run(FIVE)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("amp_mode", ["amp", torch.float16])
def test_autocast_scaling_and_clipping_are_those_of_a_plain_loop(device, amp_mode):
    def build():
        return parts(torch.float32, lambda model: model.to(device))

    dtype = torch.bfloat16 if (device, amp_mode) == ("cpu", "amp") else torch.float16
    (plain, optimizer), scaler = build(), torch.amp.GradScaler(device)
    for x, y in SINGLE:
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = mse_loss(plain(x.to(device)), y.to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()

    model, optimizer = build()
    options = {"device": device, "amp_mode": amp_mode, "scaler": True, "clip_grad_norm": 0.1}
    trainer = trainer_for(model, optimizer, output_transform=lambda *all: all[2].dtype, **options)
    assert trainer.run(SINGLE).output == dtype
    assert_same(model, plain)
    assert trainer.state.scaler.state_dict() == scaler.state_dict()


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nested_batches_are_moved_and_keep_their_types(device):
    one, Pair = torch.ones(4, 3), collections.namedtuple("Pair", "left right")
    x = collections.UserDict(
        deep=[(one, "text", None)],
        pair=Pair(Record(one), collections.defaultdict(list, value=one)),
        packed=pack_sequence([one]),
    )
    trainer = trainer_for(
        *parts(torch.float32, lambda model: model.to(device)),
        device=device,
        non_blocking=True,
        model_fn=lambda model, x: model(x["deep"][0][0]),
        output_transform=lambda x, y, y_pred, loss: (x, y),
    )
    moved, y = trainer.run([(x, torch.ones(4, 2))]).output
    pair, packed = moved["pair"], moved["packed"]
    tensors = [y, pair.left.value, pair.right["value"], packed.data]
    assert {tensor.device.type for tensor in tensors} == {device}
    assert (type(moved), pair.right.default_factory) == (collections.UserDict, list)
    assert moved["deep"][0][1:] == ("text", None)
    assert packed.batch_sizes.is_cpu
    assert x["deep"][0][0] is x["pair"].left.value is x["pair"].right["value"] is one


@pytest.mark.parametrize(
    "prepare",
    [
        lambda batch: (batch["x"], batch["y"]),
        operator.itemgetter("x", "y"),
        lambda batch, where, eagerly: (batch["x"].to(where), batch["y"].to(where)),
        lambda batch, **options: (batch["x"].to(**options), batch["y"].to(**options)),
    ],
)
def test_prepare_batch_may_take_the_device_or_leave_the_moving(prepare):
    model, optimizer = parts(wrap=lambda model: model.to("meta"))
    options = {"prepare_batch": prepare, "output_transform": lambda *all: all[:2]}
    trainer = trainer_for(model, optimizer, device="meta", **options)
    assert all(part.is_meta for part in trainer.run([{"x": x, "y": y} for x, y in FIVE]).output)


def test_batches_are_weighted_as_prepared():
    model, optimizer = parts()
    trainer = trainer_for(model, optimizer, 5, prepare_batch=lambda index: FIVE[index])
    expected = trainer_for(*parts(), 5).run(FIVE).metrics
    assert trainer.run(range(5)).metrics == expected
    assert_close(model, on_large_batches([FIVE]))


def quiet_job(device):
    model, optimizer = parts(wrap=lambda model: model.to(device))
    trainer = trainer_for(model, optimizer, 3, device=device, clip_grad_norm=1.0)
    trainer.extend(LogReport(log_name=None))
    return trainer, [(x.to(device), y.to(device)) for x, y in FIVE]


def test_nothing_is_read_back_before_the_row():
    trainer, data = quiet_job("meta")
    done = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, done.append, trainer.live.iteration)
    with pytest.raises(RuntimeError, match="meta tensor"):
        trainer.run(data)
    assert done == [1, 2, 3, 4, 5]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_gpu_is_not_waited_for_between_rows():
    trainer, data = quiet_job("cuda")
    trainer.on(Events.ITERATION_STARTED)(lambda: torch.cuda.set_sync_debug_mode("error"))
    trainer.on(Events.ITERATION_COMPLETED)(lambda: torch.cuda.set_sync_debug_mode("default"))
    try:
        loss = trainer.run(data).metrics["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss == pytest.approx(quiet_job("cpu")[0].run(FIVE).metrics["loss"])


def test_a_compiled_model_is_compiled_once_for_training_and_once_for_evaluation():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    data = batches(4, 4, 4, 4, 4)
    model, optimizer = parts(wrap=lambda m: torch.compile(m, backend=backend, fullgraph=True))
    trainer = trainer_for(model, optimizer, 4, clip_grad_norm=0.1)
    trainer.extend(Evaluate(model, stoker.create_supervised_evaluator(model), data))
    trainer.run(data, max_epochs=2)
    assert len(graphs) == 2
    assert_close(model, on_large_batches([data[:4], data[4:]] * 2, clip=0.1))


def test_a_finished_trainer_is_freed_without_the_collector():
    trainer = trainer_for(*parts(), 2)
    trainer.run(FIVE)
    alive = weakref.ref(trainer)
    gc.disable()
    try:
        del trainer
        assert alive() is None
    finally:
        gc.enable()


def test_neither_library_of_metrics_is_imported():
    code = (
        "import sys, stoker, torch\n"
        "stoker.create_supervised_evaluator(torch.nn.Identity(), {'m': max}).run([(1, 2)])\n"
        "assert not {'ignite', 'torchmetrics'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": print}, "not a torch.nn.Module"),
        ({"optimizer": nn.MSELoss()}, "The order is"),
        ({"loss_fn": nn.MSELoss}, "class MSELoss.*parentheses"),
        ({"gradient_accumulation_steps": 0}, "is 0, but must be"),
        ({"gradient_accumulation_steps": 2.5}, "whole number"),
        ({"gradient_accumulation_steps": True}, "is True, but must be"),
        ({"clip_grad_norm": True}, "positive number such as 1.0"),
        ({"clip_grad_norm": 0}, "pass None"),
        ({"amp_mode": "apex"}, "'apex', not None"),
        ({"scaler": True}, 'Add amp_mode="amp"'),
        ({"scaler": torch.amp.GradScaler, "amp_mode": "amp"}, "class GradScaler"),
        ({"prepare_batch": lambda a, b: 0}, "the batch alone"),
    ],
)
def test_wrong_arguments_are_explained_at_once(options, message):
    model, optimizer = parts()
    arguments = {"model": model, "optimizer": optimizer, "loss_fn": mse_loss} | options
    with pytest.raises((TypeError, ValueError), match=message):
        create_supervised_trainer(**arguments)


@pytest.mark.parametrize(
    ("batch", "loss_fn", "message"),
    [
        ({"x": 1, "y": 2}, mse_loss, r"keys \['x', 'y'\].*prepare_batch="),
        ([1, 2, 3], mse_loss, "list of length 3"),
        (torch.ones(4, 3), mse_loss, r"shape \(4, 3\), not a pair"),
        (FIVE[0], nn.MSELoss(reduction="none"), r"shape \(4, 2\).*mean"),
        (FIVE[0], lambda *pair: mse_loss(*pair).item(), "without .item"),
    ],
)
def test_wrong_batches_and_losses_are_explained(batch, loss_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_for(*parts(), 1, loss_fn).run([batch])


def test_deterministic_says_what_replaces_it():
    with pytest.warns(UserWarning, match="no effect.*Checkpoint"):
        trainer_for(*parts(), deterministic=True)
