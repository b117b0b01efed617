"""`create_supervised_evaluator`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from stoker.arguments import check_functions, check_model
from stoker.engine import Engine
from stoker.events import Events
from stoker.extensions.extra_forward_passes import ExtraForwardPasses
from stoker.reporting.batches import default_weight
from stoker.storage.folder import Name
from stoker.supervised.batches import MODEL_FIX, Device, call_model, preparer, unchanged
from stoker.supervised.metrics import Metrics
from stoker.supervised.precision import AmpMode, autocaster, device_of
from stoker.supervised.replicas import Replicas
from stoker.torch_internals import uncompiled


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
    """An engine that runs the model on batches of `(x, y)`, in eval mode and without gradients.

    `metrics` names Ignite metrics, torchmetrics objects, and functions of `(y_pred, y)`.

    >>> evaluator = create_supervised_evaluator(torch.nn.Identity(), {"error": torch.nn.L1Loss()})
    >>> evaluator.run([(torch.ones(3), torch.ones(3)), (torch.ones(1), torch.zeros(1))]).metrics
    {'error': 0.25}
    """
    check_model(model, MODEL_FIX)
    check_functions(
        prepare_batch=unchanged if prepare_batch is None else prepare_batch,
        model_transform=model_transform,
        output_transform=output_transform,
        model_fn=model_fn,
    )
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
