"""Runs Ignite metrics, torchmetrics objects and functions, and imports neither library."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stoker.engine import Engine
from stoker.events import Events, Priority
from stoker.messages import describe
from stoker.reporting.reports import report

_EXAMPLE = 'metrics={"accuracy": Accuracy()}'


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
            engine.add_event_handler(
                Events.EPOCH_COMPLETED(priority=Priority.WRITER), self._compute
            )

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
                if isinstance(result, Tensor):
                    result = result.cpu() if result.ndim else result.item()
                engine.state.metrics[key] = result


def _is_updatable(metric: object) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("reset", "update", "compute"))
