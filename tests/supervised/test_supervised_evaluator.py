"""`create_supervised_evaluator`, against scikit-learn and Ignite's."""

import ignite.engine
import pytest
import torch
from ignite.metrics import Accuracy, Loss
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassF1Score

from stoker import Engine, create_supervised_evaluator
from stoker.extensions import Evaluate, LogReport

RANDOM = torch.Generator().manual_seed(0)
X, Y = torch.randn(23, 3, generator=RANDOM), torch.randint(3, (23,), generator=RANDOM)
DATA = list(zip(X.split(10), Y.split(10), strict=True))
F1 = pytest.approx(f1_score(Y, X.argmax(1), average="macro"))
ACCURACY = pytest.approx(accuracy_score(Y, X.argmax(1)))


def accuracy(y_pred, y):
    return (y_pred.argmax(1) == y).double().mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_three_kinds_of_metric_cover_each_run_alone(device):
    matrix = MulticlassConfusionMatrix(3)
    metrics = {"ignite": Accuracy(), "f1": MulticlassF1Score(3), "function": accuracy}
    metrics |= {"loss": nn.CrossEntropyLoss(), "matrix": matrix, "again": matrix}
    evaluator = create_supervised_evaluator(nn.Dropout(), metrics, device)
    evaluator.run(DATA[:1])
    results = evaluator.run(DATA).metrics
    expected = confusion_matrix(Y, X.argmax(1)).tolist()
    assert results.pop("matrix").tolist() == results.pop("again").tolist() == expected
    loss = pytest.approx(cross_entropy(X, Y).item())
    assert results == {"ignite": ACCURACY, "f1": F1, "function": ACCURACY, "loss": loss}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_are_moved_to_the_device_and_scored_there(device):
    metrics = {"accuracy": accuracy, "loss": nn.CrossEntropyLoss()}
    state = create_supervised_evaluator(nn.Dropout(), metrics, device).run(DATA)
    assert [part.device.type for part in state.output] == [device, device]
    expected = {"accuracy": accuracy(X, Y).item(), "loss": cross_entropy(X, Y).item()}
    assert state.metrics == pytest.approx(expected)


def test_ignites_evaluator_gives_the_same():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())

    def run(create):
        return create(
            model.train(),
            {"accuracy": Accuracy(), "double": 2 * Loss(cross_entropy)},
            prepare_batch=lambda batch, device, non_blocking: (-batch[0], batch[1]),
            model_fn=lambda model, x: [model(x + 1)],
            model_transform=lambda output: output[0],
        ).run(DATA)

    ours, theirs = run(create_supervised_evaluator), run(ignite.engine.create_supervised_evaluator)
    assert ours.metrics == theirs.metrics
    assert torch.equal(ours.output[0], theirs.output[0])
    assert not ours.output[0].requires_grad


def test_a_collection_names_its_results():
    def run(wrap):
        metrics = wrap(MetricCollection({"f1": MulticlassF1Score(3)}))
        return create_supervised_evaluator(nn.Identity(), metrics).run(DATA).metrics

    assert run(lambda collection: collection) == {"f1": F1}
    assert run(lambda collection: {"all": collection}) == {"all/f1": F1}


@pytest.mark.parametrize(
    ("transform", "sign"),
    [
        (lambda x, y, y_pred: (-y_pred, y), -1),
        (lambda x, y, y_pred: {"y_pred": -y_pred, "y": y}, -1),
        (lambda x, y, y_pred: (x, y, -y_pred), 1),
    ],
)
def test_metrics_read_the_output_if_it_holds_the_pair(transform, sign):
    evaluator = create_supervised_evaluator(
        nn.Identity(), {"accuracy": accuracy}, output_transform=transform
    )
    expected = accuracy_score(Y, (sign * X).argmax(1))
    assert evaluator.run(DATA).metrics == {"accuracy": pytest.approx(expected)}


def test_evaluate_logs_every_kind(tmp_path):
    model, trainer, log = nn.Dropout(), Engine(lambda batch: None), LogReport(log_name=None)
    metrics = {"a": Accuracy(), "b": MulticlassF1Score(3), "c": accuracy}
    evaluator = create_supervised_evaluator(model, metrics, out=tmp_path)
    trainer.extend(Evaluate(model, evaluator, DATA), log)
    trainer.run([0], max_epochs=2)
    assert [[row[f"val/{key}"] for key in "abc"] for row in log.log] == [
        [ACCURACY, F1, ACCURACY]
    ] * 2
    assert model.training
    assert evaluator.out == tmp_path


def test_autocast_works_on_the_cpu():
    model = nn.Linear(3, 3)
    with torch.autocast("cpu"):
        expected = model(DATA[-1][0])
    y_pred, _ = create_supervised_evaluator(model, amp_mode="amp").run(DATA).output
    assert y_pred.dtype == torch.bfloat16
    assert torch.equal(y_pred, expected)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([Accuracy()], "by name"),
        (MulticlassF1Score(3), "by name"),
        ("cuda", "by name"),
        ({"accuracy": Accuracy}, r"Create one: Accuracy\("),
        ({"accuracy": 0.5}, "'accuracy' is 0.5, not an Ignite metric"),
        ({1: accuracy}, "named 1"),
        ({"hits": lambda y_pred, y: y_pred.argmax(1) == y}, r"'hits'.*\.mean\(\)"),
    ],
)
def test_wrong_metrics_are_explained(metrics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_supervised_evaluator(nn.Identity(), metrics).run(DATA)
