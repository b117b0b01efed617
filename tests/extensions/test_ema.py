"""`EMA`, against torch's `AveragedModel` and the formula."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from jobs import Killed, bits, kill
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from stoker import Engine, Events, create_supervised_trainer, create_trainer, evaluate, predict
from stoker.extensions import EMA, Checkpoint, Evaluate, KeepBest

DATA = list(torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0)))


def parts(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).to(device, dtype)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def learn(model, optimizer, x):
    optimizer.zero_grad()
    (model(x) - 1).square().mean().backward()
    optimizer.step()


def averaged(model, decay):
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    peer.update_parameters(model)  # Its first update only copies.
    return peer


def test_the_average_and_the_buffers_are_those_of_averaged_model_to_the_bit():
    model, optimizer = parts()
    ema, peer = EMA(model, optimizer, decay=0.9), averaged(model, 0.9)
    trainer = create_trainer(
        model, optimizer, lambda x: (model(x) - 1).square().mean(), accumulate=2
    )
    trainer.extend(ema)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, peer.update_parameters, model)
    trainer.run(DATA, max_epochs=3)
    trained = bits(model)
    with ema.applied():
        assert bits(model) == bits(peer.module) != trained
        model(DATA[0])  # In training mode, so that it moves the running means.
    assert bits(model) == trained


def test_it_counts_updates_and_not_iterations():
    model, optimizer = parts()
    ema = EMA(model, optimizer)
    trainer = create_supervised_trainer(
        model, optimizer, nn.MSELoss(), gradient_accumulation_steps=4
    )
    trainer.extend(ema)
    trainer.run([(x, x[:, :1]) for x in DATA])
    assert ema.updates == 2


def test_warmup_follows_the_formula_from_the_weights_before_the_first_update():
    model, optimizer = parts(torch.float64)
    ema = EMA(model, optimizer, decay=0.3, warmup=True)
    nn.init.ones_(model[0].weight)  # As when pretrained weights are loaded late.
    expected = model[0].weight.detach().clone()
    for n, x in enumerate(DATA, start=1):
        learn(model, optimizer, x.double())
        decay = min(0.3, (1 + n) / (10 + n))
        expected = decay * expected + (1 - decay) * model[0].weight.detach()
    with ema.applied():
        torch.testing.assert_close(model[0].weight, expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_half_precision_the_average_is_float32_and_applying_never_rounds_it(device, dtype):
    model, optimizer = parts(dtype, device)
    ema, weight = EMA(model, optimizer, decay=0.999), model[2].weight
    first = expected = weight.detach().double()
    for x in DATA * 5:
        learn(model, optimizer, x.to(device, dtype))
        expected = 0.999 * expected + 0.001 * weight.detach().double()
        trained = weight.detach().clone()
        with ema.applied():
            assert torch.equal(weight, ema.state_dict()["average"]["2.weight"].to(dtype))
        assert torch.equal(weight, trained)
    average = ema.state_dict()["average"]["2.weight"]
    assert average.dtype == torch.float32 and (expected - first).abs().max() > 1e-3
    torch.testing.assert_close(average.double(), expected, rtol=0, atol=1e-6)


def test_applying_keeps_addresses_and_ties_nests_and_is_undone_after_an_error():
    model = nn.Sequential(nn.Linear(1100, 1100), nn.Linear(1100, 1100))
    model[1].weight, model.scale = model[0].weight, nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    ema, peer = EMA(model, optimizer, decay=0.5), averaged(model, 0.5)
    (model(torch.ones(1100)).sum() * model.scale).backward()
    optimizer.step()
    peer.update_parameters(model)
    trained, address, state = (
        bits(model),
        model[0].weight.data_ptr(),
        copy.deepcopy(ema.state_dict()),
    )
    with pytest.raises(RuntimeError, match="Leave the block"), ema.applied(), ema.applied():
        assert bits(model) == bits(peer.module) and model[1].weight.data_ptr() == address
        torch.testing.assert_close(ema.state_dict(), state, rtol=0, atol=0)
        optimizer.step()
    assert bits(model) == trained
    torch.testing.assert_close(ema.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("is_attached", [True, False])
def test_given_as_the_model_it_is_swapped_in_and_saved_unasked(tmp_path, is_attached):
    def script(out, stop=99):
        model, optimizer = parts()
        ema = EMA(model, optimizer, decay=0.8)
        trainer = Engine(lambda x: learn(model, optimizer, x), out=out)
        trainer.extend(
            Evaluate(ema, lambda x: {"y": model(x).mean()}, DATA[:1]),
            KeepBest(ema, maximize="val/y"),
            Checkpoint({"model": model, "optimizer": optimizer}, trigger=(1, "iteration")),
            *[ema] * is_attached,
        )
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
        return trainer.run(DATA).metrics["val/y"], ema, model

    reference, optimizer = parts()
    peer = averaged(reference, 0.8).eval()
    for x in DATA:
        learn(reference, optimizer, x)
        peer.update_parameters(reference)
    with pytest.raises(Killed):
        script(tmp_path, stop=4)
    value, ema, model = script(tmp_path)
    assert value == peer(DATA[0]).mean().item()
    assert evaluate(ema, lambda x: {"y": model(x).mean()}, DATA[:1]) == {"y": value}
    assert torch.equal(predict(ema, model, DATA[:1]), peer(DATA[0]))
    torch.testing.assert_close(
        torch.load(tmp_path / "best.pt"), peer.module.state_dict(), rtol=0, atol=0
    )
    assert bits(model) == bits(reference)


@pytest.mark.parametrize("is_used_in_run", [False, True])
def test_one_that_no_extension_knows_is_saved_with_its_optimizer(tmp_path, is_used_in_run):
    def script(stop=99):
        model, optimizer = parts()
        ema = EMA(model, optimizer, decay=0.8)
        trainer = Engine(lambda x: learn(model, optimizer, x), out=tmp_path)
        named = {"model": model, "optimizer": optimizer}
        trainer.extend(Checkpoint(named, trigger=(1, "iteration")))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
        if is_used_in_run:
            trainer.on(Events.ITERATION_COMPLETED)(lambda: predict(ema, model, DATA[:1]))
        trainer.run(DATA)
        with ema.applied():
            return bits(model)

    reference, optimizer = parts()
    peer = averaged(reference, 0.8)
    for x in DATA:
        learn(reference, optimizer, x)
        peer.update_parameters(reference)
    with pytest.raises(Killed):
        script(stop=4)
    assert script() == script() == bits(peer.module)


def test_restore_sets_both_the_model_and_the_average(tmp_path):
    model, optimizer = parts()
    ema = EMA(model, optimizer, decay=0.8)
    trainer = Engine(lambda x: learn(model, optimizer, x), out=tmp_path)
    trainer.extend(
        ema,
        Evaluate(ema, lambda _: {"loss": abs(trainer.state.epoch - 2)}, [0]),
        KeepBest(ema, minimize="val/loss", restore=True),
    )
    trainer.run(DATA, max_epochs=4)
    best = torch.load(tmp_path / "best.pt")
    torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)
    with ema.applied():
        torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)


class ScheduleFree(torch.optim.SGD):
    """Has other weights for evaluating, and refuses to step with those."""

    def eval(self):
        self._move(False, 100)

    def train(self):
        self._move(True, -100)

    def _move(self, mode, shift):
        if self.param_groups[0].get("train_mode", True) != mode:
            self.param_groups[0]["train_mode"] = mode
            self.param_groups[0]["params"][0].data += shift

    def step(self):
        assert self.param_groups[0].get("train_mode", True)
        super().step()


def test_an_optimizer_with_train_and_eval_may_stand_in_the_list(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = ScheduleFree(model.parameters(), lr=1.0)
    trainer = create_trainer(model, optimizer, lambda _: model.weight.sum(), out=tmp_path)

    def val_step(_):
        return {"w": model.weight.sum()}

    trainer.extend(
        Evaluate([model, optimizer], val_step, [0]),
        KeepBest([model, optimizer], maximize="val/w", restore=True),
    )
    assert trainer.run([0], max_epochs=3).metrics["val/w"] == 97
    assert torch.load(tmp_path / "best.pt")["weight"] == model.weight == 99
    assert evaluate([model, optimizer], val_step, [0]) == {"w": 99}
    assert model.weight == 99


def test_a_subclass_that_calls_its_bases_step_is_one_update_and_a_dropped_ema_is_freed():
    model, _ = parts()
    optimizer = ScheduleFree(model.parameters(), lr=0.1)
    ema = EMA(model, optimizer)
    learn(model, optimizer, DATA[0])
    assert ema.updates == 1
    del ema
    gc.collect()
    assert not optimizer._optimizer_step_post_hooks


def test_a_compiled_optimizer_step_gives_the_same_average():
    model, optimizer = parts()
    ema, peer = EMA(model, optimizer, decay=0.5), averaged(model, 0.5)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for x in DATA[:3]:
        model(x).square().mean().backward()
        step()
        peer.update_parameters(model)
    with ema.applied():
        assert bits(model) == bits(peer.module)


def test_bad_arguments_are_refused():
    model, optimizer = parts()
    for arguments, options, message in [
        ((model, 0.999), {}, r"EMA\(model, optimizer, decay=0.999\)"),
        ((model, optimizer), {"decay": 1}, "must be below 1"),
        ((model, optimizer), {"decay": -0.1}, "from 0 up"),
        ((model, optimizer), {"warmup": 100}, "not True or False"),
        ((copy.deepcopy(model), optimizer), {}, "and no copy"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            EMA(*arguments, **options)
    with pytest.raises(TypeError, match=r"of type SGD.* if it has train\(\) and eval\(\)"):
        Evaluate([model, optimizer], lambda batch: None, [0])


def test_a_wrapper_that_hides_its_optimizer_is_refused():
    model, optimizer = parts()
    with pytest.raises(TypeError, match="takes no step hooks. Give EMA the torch.optim optimizer"):
        EMA(model, SimpleNamespace(param_groups=optimizer.param_groups))


@pytest.mark.parametrize(
    ("other", "found"),
    [(nn.Sequential(nn.Linear(3, 5)), r"a .* shape \(5, 3\)"), (nn.Linear(3, 4), "no such")],
)
def test_an_average_of_other_layers_is_refused(other, found):
    saved = EMA(*parts())
    saved.reset()
    ema = EMA(other, torch.optim.SGD(other.parameters()))
    with pytest.raises(ValueError, match=rf"0.weight is .* \(4, 3\), but the model has {found}"):
        ema.load_state_dict(saved.state_dict())
