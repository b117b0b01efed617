"""`create_supervised_evaluator`, and its metrics. It imports neither Ignite nor torchmetrics."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from stoker.arguments import check_functions, check_model
from stoker.engine import Engine
from stoker.events import Events, Priority
from stoker.extensions.evaluation import ExtraForwardPasses
from stoker.messages import describe
from stoker.reporting.batches import default_weight
from stoker.reporting.reports import report
from stoker.storage.folder import Name
from stoker.supervised.batches import MODEL_FIX, Device, call_model, preparer, unchanged
from stoker.supervised.precision import AmpMode, autocaster, device_of
from stoker.supervised.replicas import Replicas
from stoker.torch_internals import uncompiled

_EXAMPLE = 'metrics={"accuracy": Accuracy()}'


def _prediction_and_target(x: Any, y: Any, y_pred: Any) -> tuple[Any, Any]:
    return y_pred, y


def create_supervised_evaluator(
    model: Module,
    metrics: Mapping[str, Any] | Module | None = None,
    device: Device = None,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] | None = None,
    model_transform: Callable[[Any], Any] = unchanged,
    output_transform: Callable[[Any, Any, Any], Any] = _prediction_and_target,
    amp_mode: AmpMode = None,
    model_fn: Callable[[Any, Any], Any] = call_model,
    *,
    out: Name | None = None,
    config: Any = None,
) -> Engine:
    """An engine that runs the model on batches of `(x, y)`, and computes metrics.

    Each step calls `model.eval()`, and runs without gradients. The results are in `state.metrics`.
    A metric is one of these:

    - A function of `(y_pred, y)`, or a loss module. The result is the mean of its values, weighted
      by batch size. That is wrong for F1, AUC and other scores that are not means.
    - An Ignite metric. The result is as Ignite gives it.
    - A torchmetrics object. It is moved to the device, reset for each epoch, and computed at the
      epoch's end. A dict of results gives `name/key`.

    Functions and torchmetrics objects read `state.output` if it is a pair, or has the keys
    `y_pred` and `y`. Otherwise they read the model's `y_pred` and the batch's `y`. Stoker imports
    neither library.

    >>> evaluator = create_supervised_evaluator(torch.nn.Identity(), {"error": torch.nn.L1Loss()})
    >>> evaluator.run([(torch.ones(3), torch.ones(3)), (torch.ones(1), torch.zeros(1))]).metrics
    {'error': 0.25}

    Args:
        model: It may be compiled, or in DDP or FSDP2. It is never moved.
        metrics: The metrics by name, or a torchmetrics `MetricCollection`.
        device: Where to move batches, as for `create_supervised_trainer`.
        non_blocking: Is passed to `to`.
        prepare_batch: Makes `(x, y)` of a batch, as for `create_supervised_trainer`.
        model_transform: Makes `y_pred` of the model's output.
        output_transform: Makes `state.output` of `(x, y, y_pred)`. By default, `(y_pred, y)`.
        amp_mode: Runs the model under autocast, as for `create_supervised_trainer`.
        model_fn: `model_fn(model, x)` calls the model. By default, `model(x)`.
        out: The run's folder or URL, as for `Engine`.
        config: The run's settings, as for `Engine`.
    """
    check_model(model, MODEL_FIX)
    transforms = {"model_transform": model_transform, "output_transform": output_transform}
    check_functions(model_fn=model_fn, **transforms)
    # Ranks may have different numbers of batches, so DDP must not get to send its buffers.
    module, wrapper = model, uncompiled(model)
    if isinstance(wrapper, DistributedDataParallel):
        module = wrapper.module
        if device is None and wrapper.device_ids:  # The wrapper would have moved the input.
            device = wrapper.device
    replicas = Replicas(module)
    quiet = replicas.without_buffer_sync if replicas.wrappers else nullcontext
    prepare = preparer(prepare_batch, device, non_blocking)
    autocast = autocaster(amp_mode, model, device)
    measures = Metrics(metrics, lambda: device_of(model, device))

    def forward(x: Any) -> Any:
        model.eval()
        with torch.no_grad(), autocast(), quiet():
            return model_transform(model_fn(module, x))

    def step(engine: Engine, batch: Any) -> Any:
        with torch.no_grad():
            x, y = prepare(batch)
            engine.loop.reports.batch_weight = default_weight((x, y))
            y_pred = forward(x)
            output = output_transform(x, y, y_pred)
            measures.update(output, y_pred, y)
        return output

    evaluator = Engine(step, out=out, config=config)
    measures.attach(evaluator)
    if replicas.sharded:
        passes = ExtraForwardPasses([model], lambda batch: forward(prepare(batch)[0]))
        evaluator.extend(passes, trigger=Events.EPOCH_STARTED)
    return evaluator


class Metrics:
    """`device()` says where the states of torchmetrics objects belong."""

    def __init__(self, metrics: Any, device: Callable[[], torch.device]) -> None:
        self._device = device
        self._attachable: dict[str, Any] = {}
        self._updatable: dict[str, Any] = {}
        self._functions: dict[str, Any] = {}
        if _is_updatable(metrics) and hasattr(metrics, "keys"):
            self._updatable[""] = metrics  # A MetricCollection names its results itself.
        elif isinstance(metrics, Mapping | torch.nn.ModuleDict):
            for name, metric in metrics.items():
                self._kind_of(name, metric)[name] = metric
        elif metrics is not None:
            raise TypeError(f"metrics= takes metrics by name, not {describe(metrics)}: {_EXAMPLE}.")
        self._distinct = list({id(metric): metric for metric in self._updatable.values()}.values())

    def attach(self, engine: Engine) -> None:
        for name, metric in self._attachable.items():
            metric.attach(engine, name)
        if self._updatable:
            engine.add_event_handler(Events.EPOCH_STARTED, self._reset)
            before_readers = Events.EPOCH_COMPLETED(priority=Priority.WRITER)
            engine.add_event_handler(before_readers, self._compute)

    def update(self, output: Any, y_pred: Any, y: Any) -> None:
        """Like Ignite's, the others read the step's output, if it has the two in it."""
        if isinstance(output, Mapping) and "y_pred" in output and "y" in output:
            y_pred, y = output["y_pred"], output["y"]
        elif isinstance(output, tuple | list) and len(output) == 2:
            y_pred, y = output
        for metric in self._distinct:
            metric.update(y_pred, y)
        if self._functions:
            report({name: function(y_pred, y) for name, function in self._functions.items()})

    def _kind_of(self, name: object, metric: object) -> dict[str, Any]:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a metric is named {describe(name)}, not by a word: {_EXAMPLE}.")
        if isinstance(metric, type):
            raise TypeError(
                f"the metric {name!r} is {describe(metric)}. Create one: {metric.__name__}(...)."
            )
        if callable(getattr(metric, "attach", None)):
            return self._attachable
        if _is_updatable(metric):
            return self._updatable
        if callable(metric):
            return self._functions
        raise TypeError(
            f"the metric {name!r} is {describe(metric)}, not an Ignite metric, a torchmetrics "
            "object or a function of (y_pred, y)."
        )

    def _reset(self) -> None:
        for metric in self._distinct:
            if isinstance(metric, Module):
                metric.to(self._device())
            metric.reset()

    def _compute(self, engine: Engine) -> None:
        for name, metric in self._updatable.items():
            results = metric.compute()
            if isinstance(results, Mapping):
                named = {f"{name}/{key}" if name else key: part for key, part in results.items()}
            else:
                named = {name: results}
            for key, result in named.items():
                if isinstance(result, torch.Tensor):
                    result = result.cpu() if result.ndim else result.item()
                engine.state.metrics[key] = result


def _is_updatable(metric: object) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("reset", "update", "compute"))
