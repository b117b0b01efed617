"""Reports how weights and gradients are distributed."""

from typing import Any

import torch

from stoker.arguments import check_model
from stoker.distributed.fsdp import is_sharded, reshard
from stoker.engine import Engine, Extension, Trigger, required_trigger
from stoker.events import Priority
from stoker.media import Histogram
from stoker.messages import warn
from stoker.reporting.reports import report

_HISTOGRAM_VALUES = 65_536


class ParameterStatistics(Extension):
    """Reports the `norm`, `min`, `max` and `histogram` of each parameter and of its gradient.

    Keys read `params/fc.weight/norm` and `params/fc.weight/grad_norm`. A histogram holds at most
    65,536 evenly spaced values, so that no second copy of the model is made. If the step clears
    the gradients at its end, only the weights are reported, with a warning.

    >>> trainer = Engine(lambda batch: None)
    >>> trainer.extend(ParameterStatistics(torch.nn.LayerNorm(4).requires_grad_(False)))
    >>> trainer.run([0]).metrics["params/weight/norm"]
    2.0

    Args:
        model: The module whose parameters to report.
        trigger: When to report them.
        name: The prefix of the keys.
    """

    priority = Priority.WRITER
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(
        self, model: torch.nn.Module, trigger: Trigger = (1, "epoch"), *, name: str = "params"
    ) -> None:
        check_model(model)
        self._model, self.trigger, self.name = model, required_trigger(trigger), name
        self._warned = False

    def __call__(self, engine: Engine) -> None:
        values: dict[str, Any] = {}
        reshard([self._model])
        for name, parameter in self._model.named_parameters():
            if not torch.nn.parameter.is_lazy(parameter):
                values |= _statistics(f"{self.name}/{name}/", parameter)
                if parameter.grad is not None:
                    values |= _statistics(f"{self.name}/{name}/grad_", parameter.grad)
        report(values, weight=1)

        trained = [p for p in self._model.parameters() if p.requires_grad]
        cleared = trained and all(p.grad is None for p in trained)
        if cleared and engine.state.iteration and not self._warned:
            self._warned = True
            warn(
                "ParameterStatistics found no gradients, so it reports only the weights. Call "
                "optimizer.zero_grad() at the start of the step, not at its end."
            )


def _statistics(prefix: str, tensor: torch.Tensor) -> dict[str, Any]:
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not tensor.numel():
        return {}
    flat = (tensor.abs() if tensor.is_complex() else tensor).flatten()
    if flat.dtype != torch.float64:
        flat = flat.float()  # The norm of a half-precision layer overflows.
    least, most = flat.aminmax()
    stride = -(-len(flat) // _HISTOGRAM_VALUES) | 1  # Odd, or it would pick whole columns.
    return {
        f"{prefix}norm": torch.linalg.vector_norm(flat),
        f"{prefix}min": least,
        f"{prefix}max": most,
        f"{prefix}histogram": Histogram(flat[::stride]),
    }
