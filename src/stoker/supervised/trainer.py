"""`create_supervised_trainer`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from stoker.arguments import (
    check_functions,
    check_model,
    check_optimizer,
    positive_or_none,
    whole_number,
)
from stoker.engine import Engine
from stoker.messages import describe, warn
from stoker.reporting.batches import default_weight
from stoker.storage.folder import Name
from stoker.supervised.accumulation import GradientAccumulation
from stoker.supervised.batches import MODEL_FIX, Device, call_model, preparer, unchanged
from stoker.supervised.loss_step import as_scalar
from stoker.supervised.precision import AmpMode, autocaster, checked_scaler, device_of
from stoker.supervised.replicas import Replicas, refuse_first_fsdp
from stoker.supervised.update import Update


def _detached_loss(x: Any, y: Any, y_pred: Any, loss: Tensor) -> Tensor:
    return loss.detach()


def create_supervised_trainer(
    model: Module,
    optimizer: Optimizer,
    loss_fn: Callable[[Any, Any], Tensor],
    device: Device = None,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] | None = None,
    model_transform: Callable[[Any], Any] = unchanged,
    output_transform: Callable[[Any, Any, Any, Tensor], Any] = _detached_loss,
    deterministic: bool = False,
    amp_mode: AmpMode = None,
    scaler: bool | GradScaler = False,
    gradient_accumulation_steps: int = 1,
    model_fn: Callable[[Any, Any], Any] = call_model,
    *,
    out: Name | None = None,
    clip_grad_norm: float | None = None,
    config: Any = None,
) -> Engine:
    """An engine that trains on batches of `(x, y)` to lower `loss_fn(model(x), y)`.

    Gradient accumulation gives the update of one large batch, and its groups end with the epoch.

    >>> import torch
    >>> model = torch.nn.Linear(1, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    >>> trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    >>> trainer.run([(torch.ones(4, 1), torch.ones(4, 1))], max_epochs=2).metrics["loss"] < 1e-9
    True
    """
    check_model(model, MODEL_FIX)
    order = "The order is create_supervised_trainer(model, optimizer, loss_fn)."
    check_optimizer(optimizer, order, needs_lr=False)
    check_functions(
        loss_fn=loss_fn,
        prepare_batch=unchanged if prepare_batch is None else prepare_batch,
        model_transform=model_transform,
        output_transform=output_transform,
        model_fn=model_fn,
    )
    steps, fix = gradient_accumulation_steps, "It counts the batches in one update."
    length = whole_number("gradient_accumulation_steps", steps, 1, fix, bools=False)
    max_norm = positive_or_none("clip_grad_norm", clip_grad_norm)
    if length > 1 or max_norm is not None:
        refuse_first_fsdp(model)
    if deterministic:
        warn(
            "deterministic=True has no effect, and can be dropped. For a run that repeats and "
            "resumes exactly, call torch.manual_seed and attach stoker.extensions.Checkpoint."
        )
    prepare = preparer(prepare_batch, device, non_blocking)
    autocast = autocaster(amp_mode, model, device)
    update = Update(optimizer, checked_scaler(scaler, amp_mode, device_of(model, device)), max_norm)
    accumulation = GradientAccumulation(update, Replicas(model), length, _is_sum(loss_fn))

    def step(engine: Engine, batch: Any) -> Any:
        model.train()
        x, y = prepare(batch)
        size = engine.loop.reports.batch_weight = default_weight((x, y))
        with accumulation.next_batch(engine):
            with autocast():
                y_pred = model_transform(model_fn(model, x))
                loss = _checked_loss(loss_fn(y_pred, y))
            accumulation.add(engine, loss, size)
        return output_transform(x, y, y_pred, loss)

    trainer = Engine(step, out=out, config=config)
    trainer.extend(accumulation)
    if update.scaler is not None:
        trainer.state.scaler = update.scaler
    return trainer


def _is_sum(loss_fn: object) -> bool:
    """Whether the loss is a sum, which needs no weighting when batches are accumulated."""
    keywords = getattr(loss_fn, "keywords", {})  # Of a partial.
    return bool(getattr(loss_fn, "reduction", keywords.get("reduction")) == "sum")


def _checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"loss_fn returned {describe(loss)}, not a tensor. Return the loss alone, without "
            ".item(), and send other values with stoker.report."
        )
    return as_scalar(loss, "loss_fn")
