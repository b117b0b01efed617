"""`create_trainer`, against one large batch and against Hugging Face's `Trainer`."""

import copy
import functools
import itertools
from contextlib import suppress

import pytest
import torch
from jobs import Killed, Samples, Stream, bits, kill, make_model, seed_all
from parts import column, timeless
from scripts import warnings_of
from token_job import Parts, in_groups, loss_of, make_batches, numbers_in, with_large_batches
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import stoker
from stoker import Events, create_trainer, report
from stoker.extensions import EMA, Checkpoint, FailOnNonFinite, LogReport, Schedule

LENGTHS = [[12, 11, 12], [1], [2, 1], [9, 12, 3, 7], [1, 1], [12], [4, 2]]


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-13)


def logged(trainer):
    trainer.extend(log := LogReport(trigger=(1, "iteration"), log_name=None))
    return log


def simple(loss_step=None, **options):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = loss_step or (lambda model, x: model(x).square().mean())
    return create_trainer(model, optimizer, lambda x: step(model, x), **options)


ONES = [torch.ones(2, 1)] * 5


@pytest.mark.parametrize("wrap", [list, Unsized])
@pytest.mark.parametrize("accumulate", [1, 2, 3, 7, 9])
def test_an_update_is_that_of_one_large_batch(accumulate, wrap):
    batches, parts = make_batches(LENGTHS), Parts()
    trainer = parts.trainer(accumulate=accumulate, device="cpu")
    log = logged(trainer)
    state = trainer.run(wrap(batches), max_epochs=3)
    weights, rows = with_large_batches(3 * in_groups(batches, accumulate))
    close(parts.weights(), weights)
    close(numbers_in(log), rows)
    assert state.epoch_length * 3 == state.iteration == len(rows) == parts.scheduler.last_epoch


def test_the_large_batch_is_missed_without_the_weights_and_clipping_matters_here():
    batches, parts = make_batches(LENGTHS), Parts()
    parts.trainer(accumulate=2, weight=None).run(batches)
    weights, rows = with_large_batches(in_groups(batches, 2))
    assert (parts.weights() - weights).abs().max() > 0.01
    assert min(column(rows, "grad_norm")) < 0.4 < max(column(rows, "grad_norm"))


def test_a_row_weights_losses_by_tokens_and_the_rate_by_updates():
    batches, parts = make_batches(LENGTHS), Parts()
    metrics = parts.trainer(accumulate=3).run(batches).metrics
    rows = with_large_batches(in_groups(batches, 3))[1]
    tokens = [sum(map(sum, group)) for group in in_groups(LENGTHS, 3)]
    total = sum(row["loss"] * count for row, count in zip(rows, tokens, strict=True))
    close(metrics["loss"], total / sum(tokens))
    for key in ("lr", "grad_norm"):
        close(metrics[key], sum(column(rows, key)) / 3)


def test_a_batch_of_weight_0_adds_nothing_and_an_update_of_only_those_is_skipped():
    batches, parts = make_batches([[0], [3, 1], [5], [0, 0], [0], [0], [2], [7]]), Parts()
    assert loss_of(parts.model, batches[0]).isnan()
    trainer = parts.trainer(accumulate=2)
    trainer.extend(FailOnNonFinite())
    assert trainer.run(batches).iteration == 4
    close(parts.weights(), with_large_batches([batches[:2], batches[2:4], batches[6:]])[0])


def test_the_state_has_the_list_of_batches_the_users_data_and_detached_numbers():
    def loss_step(model, x):
        report({"inner": x.mean()})
        return {"loss": model(x).mean(), "size": len(x), "mean": x.mean(), "rest": model(x), 3: 1}

    data, seen = [torch.full((size, 1), float(size)) for size in (1, 3, 2)], []
    trainer = simple(loss_step, accumulate=2)
    for event in (Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED):
        trainer.add_event_handler(event, lambda it: seen.append(it.state.batch))
    outputs = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, outputs.append, trainer.live.output)
    state = trainer.run(data)
    assert [batch and list(map(len, batch)) for batch in seen] == [None, [1, 3], None, [2]]
    assert state.dataloader is data
    assert outputs[0].keys() == {"loss", "size", "mean", "lr"}
    assert (outputs[0]["size"], outputs[0]["mean"].item()) == (2.5, 2.5)
    assert not outputs[0]["loss"].requires_grad
    assert state.metrics["inner"] == state.metrics["mean"] == pytest.approx(14 / 6)


@pytest.mark.parametrize("wrap", [list, Unsized])
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_iters": 4}, [[0, 1], [2, 3], [4], [0, 1]]),
        ({"max_epochs": 2, "epoch_length": 2}, [[0, 1], [2, 3], [4], [0, 1]]),
        ({"epoch_length": 5}, [[0, 1], [2, 3], [4], [0, 1], [2, 3]]),
    ],
)
def test_limits_count_updates_and_none_spans_two_passes(wrap, limits, expected):
    trainer, seen = simple(lambda model, n: model(ONES[0]).mean(), accumulate=2), []
    trainer.add_event_handler(Events.ITERATION_STARTED, seen.append, trainer.live.batch)
    trainer.run(wrap(range(5)), **limits)
    assert seen == expected


def test_an_endless_stream_is_read_no_further_than_it_is_used():
    numbers = itertools.count()
    simple(lambda model, n: model(ONES[0]).mean(), accumulate=3).run(numbers, max_iters=4)
    assert next(numbers) == 12


def test_the_model_is_put_in_training_mode_and_weight_sees_the_batch_before_it_moves():
    model, devices = nn.Linear(1, 1).eval(), []

    def loss_step(batch):
        devices.append((batch["x"].device.type, batch["name"], model.training))
        return model.weight.sum()

    def weight(batch):
        devices.append(batch["x"].device.type)
        return 1

    optimizer = torch.optim.SGD(model.parameters())
    trainer = create_trainer(model, optimizer, loss_step, weight=weight, device="meta")
    trainer.run([{"x": torch.ones(1), "name": "a"}])
    assert devices == ["cpu", ("meta", "a", True)]


def test_a_compiled_model_gives_the_same_updates():
    batches = make_batches([[12, 3], [1, 2], [5, 5]])
    parts = Parts(lambda model: torch.compile(model, backend="aot_eager"))
    parts.trainer(accumulate=2).run(batches, max_epochs=2)
    close(parts.weights(), with_large_batches(2 * in_groups(batches, 2))[0])


def test_bfloat16_runs_under_autocast_without_a_scaler():
    dtypes = []

    def loss_step(model, x):
        dtypes.append(model(x).dtype)
        return model(x).float().mean()

    assert not hasattr(simple(loss_step, amp_mode=torch.bfloat16).run(ONES[:1]), "scaler")
    assert dtypes == [torch.bfloat16]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_skipped_update_steps_neither_the_scheduler_nor_the_average(tmp_path, device, fused):
    def script(out, stop=0):
        torch.manual_seed(0)
        model = nn.Linear(2, 1).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=fused)
        scheduler, ema = StepLR(optimizer, 1, 0.9), EMA(model, optimizer, decay=0.5)
        options = {"amp_mode": torch.float16, "device": device, "clip_grad_norm": 1.0, "out": out}
        trainer = create_trainer(
            model, optimizer, lambda x: 10 * model(x).float().mean(), scheduler=scheduler, **options
        )
        checkpoint = Checkpoint({"model": model, "optimizer": optimizer}, trigger=(1, "iteration"))
        trainer.extend(ema, checkpoint, FailOnNonFinite())
        log = logged(trainer)
        if stop:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
        trainer.run([torch.ones(1, 2)] * 8)
        steps = int(optimizer.state[model.weight]["step"])
        # 65536 * 10 fits into float16 once it has been halved four times.
        assert steps == scheduler.last_epoch == ema.updates == 4
        assert [row.get("grad_norm") is None for row in log.log] == [True] * 4 + [False] * 4
        assert trainer.state.scaler.get_scale() == 2**12
        with ema.applied():
            return bits(model), timeless(log.log)

    expected = script(tmp_path / "unbroken")
    for stop in (3, 7):
        with suppress(Killed):
            script(tmp_path / str(stop), stop)
        assert script(tmp_path / str(stop)) == expected


def generate():
    yield from DataLoader(Samples(13), batch_size=2)


class Positioned:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield torch.full((2, 3), self.at / 7)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


DATA = {
    "list": (lambda: list(DataLoader(Samples(13), batch_size=2)), {"max_epochs": 2}),
    "loader": (lambda: DataLoader(Samples(13, True), 2, shuffle=True), {"max_epochs": 2}),
    "ours": (lambda: stoker.data.DataLoader(Samples(13, True), 2, True), {"max_iters": 7}),
    "stream": (lambda: stoker.data.DataLoader(Stream(13, True), 2), {"max_epochs": 2}),
    "short epochs": (lambda: DataLoader(Samples(13), 2, True), {"max_iters": 7, "epoch_length": 2}),
    "generator": (generate, {"max_epochs": 1}),
    "state_dict": (Positioned, {"max_epochs": 2}),
}


@pytest.mark.parametrize("kind", DATA)
def test_a_resume_finds_its_place_among_the_batches(tmp_path, kind):
    make_data, limits = DATA[kind]

    def script(out, stop=0):
        seed_all(0)
        model, data = make_model(), make_data()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        trainer = create_trainer(
            model, optimizer, lambda x: (model(x) - 1).square().mean(), accumulate=3, out=out
        )
        log = logged(trainer)
        trainer.extend(Checkpoint({"m": model, "o": optimizer}, trigger=(1, "iteration")))
        if stop:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
        trainer.run(data, **limits)
        return bits(model), timeless(log.log)

    expected = script(tmp_path / "unbroken")
    for stop in range(2, len(expected[1]) + 1):
        with pytest.raises(Killed):
            script(tmp_path / str(stop), stop)
        assert script(tmp_path / str(stop)) == expected, stop


def test_a_resume_sees_into_loss_step_and_says_if_it_has_changed(tmp_path):
    def script(loss_step, stop=0):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = create_trainer(model, optimizer, loss_step(model), out=tmp_path)
        trainer.extend(Checkpoint({"m": model, "o": optimizer}, trigger=(1, "iteration")))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop or 99), kill)
        with suppress(Killed):
            trainer.run(ONES)

    def counting(model):
        calls = []
        return lambda x: calls.append(0) or model(x).mean() * len(calls)

    script(counting, stop=3)
    (warning,) = warnings_of(script, counting, stop=4)
    assert "may not be exact" in warning and "calls" in warning
    changed = warnings_of(script, lambda model: lambda x: model(x).sum())
    assert any("script is not as it was" in each and "loss_step" in each for each in changed)


def test_a_new_schedule_is_put_where_it_would_be(tmp_path):
    def script(make_scheduler, epochs):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"scheduler": make_scheduler(optimizer), "out": tmp_path, "accumulate": 2}
        trainer = create_trainer(model, optimizer, lambda x: model(x).mean(), **options)
        trainer.extend(Checkpoint({"m": model, "o": optimizer}, allow_changes=True))
        log = logged(trainer)
        trainer.run(ONES, max_epochs=epochs)
        return column(log.log, "lr")

    script(lambda optimizer: StepLR(optimizer, 1, 0.5), 1)
    rates = script(lambda optimizer: LambdaLR(optimizer, lambda n: 1 / (n + 1)), 2)
    assert rates == pytest.approx([0.1, 0.05, 0.025, 0.1 / 4, 0.1 / 5, 0.1 / 6])


def with_backward(model, x, **options):
    (loss := model(x).square().mean()).backward(**options)
    return loss


def whole_step(model, x):
    loss = with_backward(model, x)
    model.zero_grad()
    return loss


@pytest.mark.parametrize(
    ("loss_step", "message"),
    [
        (lambda model, x: None, "returned None as the loss.* Return the loss"),
        (lambda model, x: model(x).mean().item(), r"without \.item\(\)"),
        (lambda model, x: (model(x).mean(), 1), "or a mapping such as"),
        (lambda model, x: {"logits": model(x)}, r"no 'loss', only \['logits'\].*'labels'"),
        (lambda model, x: model(x), r"shape \(2, 1\).*\.mean\(\)"),
        (lambda model, x: model(x).mean().detach(), "without a graph"),
        (with_backward, r"call backward\(\) itself"),
        (lambda model, x: with_backward(model, x, retain_graph=True), r"call backward\(\) itself"),
        (lambda model, x: with_backward(model, x).item(), r"call backward\(\) itself"),
        (whole_step, r"call backward\(\) itself"),
        (lambda model, x: model.zero_grad() or model(x).mean(), r"call zero_grad\(\) itself"),
    ],
)
def test_a_slip_in_loss_step_is_explained_at_the_first_step(loss_step, message):
    trainer = simple(loss_step, accumulate=2)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        trainer.run(ONES)
    assert trainer.state.iteration == 1


def test_an_optimizer_of_another_model_is_warned_about_once():
    model, optimizer = nn.Linear(1, 1), torch.optim.SGD(nn.Linear(1, 1).parameters())
    trainer = create_trainer(model, optimizer, lambda x: model(x).mean())
    (warning,) = warnings_of(trainer.run, ONES)
    assert "none of the optimizer's parameters" in warning


def test_a_model_that_is_made_anew_between_two_runs_is_warned_about():
    model = nn.Linear(1, 1)
    trainer = create_trainer(model, torch.optim.SGD(model.parameters()), lambda x: model(x).mean())
    trainer.run(ONES)
    model = nn.Linear(1, 1)
    (warning,) = warnings_of(trainer.run, ONES)
    assert "none of the optimizer's parameters" in warning


def test_gradients_that_are_cleared_to_zeros_are_no_slip():
    parts, batches = Parts(), make_batches(LENGTHS)
    parts.optimizer.zero_grad = functools.partial(parts.optimizer.zero_grad, set_to_none=False)
    loss_of(parts.model, batches[0]).backward()
    parts.trainer(accumulate=2).run(batches)
    torch.testing.assert_close(parts.weights(), with_large_batches(in_groups(batches, 2))[0])


def test_a_loss_that_is_also_reported_counts_once_and_handlers_have_the_updates_weight():
    def loss_step(model, x):
        report({"loss": (loss := model(x).mean())})
        return loss

    trainer, weights = simple(loss_step, accumulate=2), {"loss": [], "extra": []}
    trainer.listen(lambda key, value, weight: weights[key].append(weight), list(weights))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, report, {"extra": 1})
    trainer.run([torch.ones(size, 1) for size in (3, 4, 5)])
    assert weights == {"loss": [3, 4, 5], "extra": [7, 5]}


@pytest.mark.parametrize("weight", [-1, float("nan"), None, torch.ones(2)])
def test_a_weight_must_be_one_number_from_0_up(weight):
    with pytest.raises((TypeError, ValueError), match=r"weight\(batch\) returned .* mean over"):
        simple(weight=lambda batch: weight).run(ONES)


def test_bad_arguments_are_refused_with_the_spelling_that_works():
    model = nn.Linear(1, 1)
    optimizer, other = (torch.optim.SGD(model.parameters()) for _ in range(2))
    for options, message in [
        ({"model": optimizer}, r"create_trainer\(model, optimizer, loss_step\)"),
        ({"loss_step": nn.MSELoss()}, "must take the batch alone"),
        ({"loss_step": lambda engine, batch: 0}, "must take the batch alone"),
        ({"optimizer": torch.optim.LBFGS(model.parameters())}, r"\(closure\).*Engine\(step\)"),
        ({"accumulate": 0}, "accumulate= is 0"),
        ({"weight": 3}, "weight= is 3, not a function"),
        ({"clip_grad_norm": True}, "not a positive number"),
        ({"amp_mode": "fp16"}, "torch.float16"),
        ({"scheduler": StepLR}, r"such as StepLR\(optimizer, 10\)"),
        ({"scheduler": ReduceLROnPlateau(optimizer)}, "minimize="),
        ({"scheduler": StepLR(other, 1)}, "another optimizer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            create_trainer(**{"model": model, "optimizer": optimizer, "loss_step": model} | options)


def test_a_scheduler_that_would_be_stepped_twice_is_warned_about():
    parts = Parts()
    with pytest.warns(UserWarning, match="stepped twice"):
        parts.trainer().extend(Schedule(parts.scheduler, (1, "iteration")))


def test_the_losses_are_those_of_hugging_faces_trainer(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    tokens, lengths = torch.randint(50, (22, 16)), torch.randint(2, 17, (22, 1))
    labels = tokens.masked_fill(torch.arange(16) >= lengths, -100)
    labels[:, 0] = -100  # It is never predicted, and some versions of Trainer would count it.
    samples = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]

    def optimizers_for(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 8)

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(samples, batch_size=2)

    arguments = transformers.TrainingArguments(
        tmp_path,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        max_grad_norm=0.5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    theirs = copy.deepcopy(model)
    peer = InOrder(theirs, arguments, train_dataset=samples, optimizers=optimizers_for(theirs))
    peer.train()

    optimizer, scheduler = optimizers_for(model)
    trainer = create_trainer(
        model,
        optimizer,
        lambda batch: model(**batch),
        accumulate=3,
        weight=lambda batch: (batch["labels"][:, 1:] != -100).sum(),
        scheduler=scheduler,
        clip_grad_norm=0.5,
    )
    log = logged(trainer)
    trainer.run(DataLoader(samples, batch_size=2), max_epochs=2)
    history = [row for row in peer.state.log_history if "loss" in row]
    assert len(history) == 8
    for ours, their_key in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")):
        assert column(log.log, ours) == pytest.approx(column(history, their_key), rel=1e-4)
