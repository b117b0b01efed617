"""`evaluate` and `predict`, against one pass over all the data."""

from collections import namedtuple

import pytest
import torch
from jobs import bits, noise, seed_all
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
)

import stoker
from stoker import create_supervised_evaluator, evaluate, predict, report

X = torch.randn(23, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Pair = namedtuple("Pair", "first second")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).double()


def in_one_pass(model):
    with torch.no_grad():
        return model.eval()(X)


def test_evaluate_gives_the_means_and_leaves_the_model_and_the_rng_state_alone(model):
    def val_step(x):
        assert not torch.is_grad_enabled()
        report({"noise": noise()}, weight=1)
        return {"loss": model(x).mean()}

    model[1].eval()
    seed_all(1)
    before, results = bits(model), evaluate(model, val_step, DataLoader(X, 5, shuffle=True))
    after = noise()
    seed_all(1)
    assert after == noise() and bits(model) == before
    assert [layer.training for layer in model] == [True, False, True]
    assert results.keys() == {"loss", "noise"}
    assert results["loss"] == pytest.approx(in_one_pass(model).mean().item(), rel=1e-12)


def test_evaluate_takes_an_engine_with_metrics_again_and_again_and_a_generator(model):
    from torchmetrics.classification import MulticlassConfusionMatrix

    labels = torch.arange(23) % 4
    evaluator = create_supervised_evaluator(model, {"matrix": MulticlassConfusionMatrix(4)})
    for count in (23, 10):
        batches = zip(X[:count].split(5), labels[:count].split(5), strict=True)
        pairs = 4 * labels[:count] + in_one_pass(model)[:count].argmax(1)
        matrix = evaluate(model, evaluator, batches)["matrix"]
        assert torch.equal(matrix.flatten(), pairs.bincount(minlength=16))


LOADERS = {
    "list": lambda: list(X.split(5)),
    "generator": lambda: iter(X.split(2)),
    "growing": lambda: list(X.split([1, 2, 20])),
    "shrinking": lambda: list(X.split([20, 2, 1])),
    "in order": lambda: DataLoader(X, 5),
    "shuffled": lambda: DataLoader(X, 5, shuffle=True),
    "workers": lambda: DataLoader(X, 5, shuffle=True, num_workers=2, persistent_workers=True),
    "ours": lambda: stoker.data.DataLoader(X, 5, shuffle=True),
    "buckets": lambda: DataLoader(X, batch_sampler=stoker.data.BucketBatchSampler(range(23), 4)),
    "of batches": lambda: DataLoader(X.split(5), batch_size=None, shuffle=True),
    "by lists": lambda: DataLoader(X, None, sampler=BatchSampler(RandomSampler(X), 5, False)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_predictions_are_in_the_datasets_order(model, kind):
    predictions = predict(model, model, LOADERS[kind]())
    assert model.training and not predictions.requires_grad
    torch.testing.assert_close(predictions, in_one_pass(model), rtol=1e-12, atol=1e-12)


def test_tuples_dicts_and_names_keep_their_structure():
    samples = [{"x": x, "name": f"n{number}"} for number, x in enumerate(X)]

    def step(engine, batch):
        x = batch["x"]
        return {"pair": Pair(x, (x[:, 0] > 0, x.numpy())), "name": batch["name"]}

    result = predict(None, step, DataLoader(samples, 4, shuffle=True))
    assert result["name"] == [sample["name"] for sample in samples]
    assert type(result["pair"]) is Pair
    torch.testing.assert_close(result["pair"], Pair(X, (X[:, 0] > 0, X)), rtol=0, atol=0)


def test_a_prediction_holds_on_to_nothing_but_its_rows():
    result = predict(None, lambda x: x.repeat(1, 1000)[:, 0], list(X.split(1)))
    assert result.untyped_storage().nbytes() == 23 * 8


def test_predicting_leaves_a_loaders_next_pass_as_it_would_have_been():
    loader, untouched = (stoker.data.DataLoader(range(9), 9, True, seed=1) for _ in range(2))
    loader.set_epoch(3)
    untouched.set_epoch(3)
    predict(None, lambda x: x, loader)
    assert torch.equal(next(iter(loader)), next(iter(untouched)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: None, "output is None, not a tensor with a row for each sample"),
        (lambda x: {"loss": x.mean()}, r"output\['loss'\] is .* use evaluate"),
        (lambda x: x @ x.T, r"shape \(3, 3\), which cannot be joined .* Pad them"),
        (lambda x: list(x), "other parts than for the first batch"),
        (lambda x: x.flatten(), "69 rows for 23 samples"),
    ],
)
def test_an_output_that_cannot_be_joined_is_explained(step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        predict(None, step, DataLoader(X, 5, shuffle=True))


def test_slips_in_the_arguments_are_explained(model):
    for function in (evaluate, predict):
        with pytest.raises(TypeError, match=f"The order is {function.__name__}"):
            function(lambda x: x, model, [X])
        with pytest.raises(ValueError, match="has no batches"):
            function(model, model, [])
        with pytest.raises(TypeError, match="Wrap a dataset in a DataLoader"):
            function(model, model, TensorDataset(X))
    with pytest.warns(UserWarning, match="has no results.*use predict"):
        evaluate(model, lambda x: model(x), [X])
    with pytest.warns(UserWarning, match="drop_last=True"):
        predict(model, model, DataLoader(X, 5, drop_last=True))


def test_a_sampler_that_pads_is_warned_about(model):
    loader = DataLoader(X, 5, sampler=DistributedSampler(X, num_replicas=2, rank=0))
    with pytest.warns(UserWarning, match="makes 24 samples out of 23.*ShardSampler") as caught:
        evaluate(model, lambda x: model(x).mean(), loader)
    assert caught[0].filename == __file__
