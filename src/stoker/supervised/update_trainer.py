"""`create_trainer`, in which an iteration is one update."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.arguments import check_model, check_optimizer, whole_number
from stoker.distributed import ddp, fsdp
from stoker.engine import Engine
from stoker.events import Events
from stoker.extensions.schedule import Schedule
from stoker.media import Media
from stoker.messages import warn
from stoker.reporting.batches import default_weight
from stoker.reporting.reports import Reports, report, reporting_to
from stoker.reporting.values import one_element, scalar
from stoker.reporting.window import Sum
from stoker.storage.folder import Name
from stoker.supervised import loss_step as checks
from stoker.supervised.batches import Device, moved
from stoker.supervised.precision import AmpMode, autocaster, device_of, scaler_for
from stoker.supervised.replicas import Replicas, refuse_first_fsdp
from stoker.supervised.update import BaseUpdater

_ORDER = "The order is create_trainer(model, optimizer, loss_step)."


def create_trainer(
    model: Module,
    optimizer: Optimizer,
    loss_step: Callable[[Any], Any],
    *,
    accumulate: int = 1,
    weight: Callable[[Any], Any] | None = None,
    scheduler: LRScheduler | None = None,
    clip_grad_norm: float | None = None,
    amp_mode: AmpMode = None,
    device: Device = None,
    out: Name | None = None,
    config: Any = None,
) -> Engine:
    """An engine in which each iteration is one update, from `accumulate` batches.

    The update equals that of one batch that holds them all, over all ranks, up to rounding. Layers
    that look across the batch, such as batch norm, still see one batch at a time.

    Triggers, `max_iters`, `epoch_length` and the scheduler all count updates, and no checkpoint
    falls between two batches of one. An update takes `accumulate` batches, or what is left of the
    pass over the data, so an epoch has `ceil(len(data) / accumulate)` iterations. The data needs
    no length.

    An update's batches are all fetched first, between one pair of `GET_BATCH` events.
    `state.batch` is always their list, and `state.dataloader` is your own object. `state.output`
    is a dict of the numbers that the update reports, detached:

    - `loss`, and `loss_step`'s other numbers, are weighted means over the update's batches. In a
      row of the log they have the batches' summed weight.
    - `lr` is the rate that the update used, in the first parameter group. Its weight is 1.
    - `grad_norm`, when clipping, is the norm before clipping. Its weight is 1.

    An update whose weight is 0 on all ranks, or that the scaler skips, counts as an iteration. It
    steps neither the optimizer, the scheduler nor an `EMA`, and has no `grad_norm`. `Checkpoint`
    saves the scheduler and the scaler unasked.

    Under DDP and FSDP2, gradients are synced once, in an update's last backward pass. One more
    `all_reduce`, of one number, sums the weights.

    >>> model = torch.nn.Linear(1, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    >>> trainer = create_trainer(model, optimizer, lambda x: model(x).square().mean(), accumulate=2)
    >>> state = trainer.run([torch.ones(4, 1)] * 5)
    >>> state.iteration, sorted(state.metrics)
    (3, ['loss', 'lr'])

    Args:
        model: Each update puts it in training mode. It may be compiled, or in DDP or FSDP2. The
            older `FullyShardedDataParallel` is refused.
        optimizer: One whose `step` needs no closure.
        loss_step: `loss_step(batch)` returns the loss, or a mapping with `loss`, such as a Hugging
            Face output. The mapping's other numbers and media are reported. It must not call
            `backward`.
        accumulate: The number of batches in one update.
        weight: `weight(batch)` is what the loss divides by, such as the batch's unpadded tokens.
            By default it is dimension 0 of the batch's first tensor. It sees the batch before
            that moves to the device. A batch of weight 0 adds nothing, even if its loss is NaN.
            To weight an evaluation alike, call `report(values, weight=...)` in its step.
        scheduler: It is stepped after each update, before any handler.
        clip_grad_norm: The largest 2-norm of all the optimizer's gradients together, after
            unscaling.
        amp_mode: `torch.bfloat16` or `torch.float16` runs `loss_step` under autocast. `"amp"`
            takes the device's usual type. Float16 gets a `GradScaler`, as `state.scaler`.
        device: Where to move each batch, as `create_supervised_trainer` does. The model is never
            moved, and an evaluation's step moves its own batch.
        out: The run's folder or URL, as for `Engine`.
        config: The run's settings, as for `Engine`.
    """
    check_model(model, _ORDER)
    check_optimizer(optimizer, _ORDER, needs_lr=False)
    checks.check_takes_batch("loss_step", loss_step, "lambda batch: model(**batch)")
    weigh = default_weight if weight is None else weight
    checks.check_takes_batch("weight=", weigh, 'lambda batch: batch["mask"].sum()')
    count = whole_number("accumulate", accumulate, 1, "It counts an update's batches.", bools=False)
    refuse_first_fsdp(model)
    autocast = autocaster(amp_mode, model, device)
    scaler = scaler_for(amp_mode, device_of(model, device))
    updater = Updater(model, optimizer, scaler, clip_grad_norm)

    # Checkpoints find the user's code, and what it uses, in the step's closure.
    def forward(batch: Any) -> Any:
        batch = moved(batch, device, non_blocking=None)
        with autocast():
            return loss_step(batch)

    def step(engine: Engine, batches: list[Any]) -> dict[str, Any]:
        weights = [checks.weight_of(weigh(batch)) for batch in batches]
        return updater.train_on(engine, forward, batches, weights)

    trainer = Engine(step, out=out, config=config)
    trainer.loop.fetcher.group_size, trainer.loop.inner_step = count, loss_step
    trainer.extend(updater)
    if scheduler is not None:
        trainer.extend(UpdateSchedule(scheduler, optimizer, updater))
    return trainer


class Updater(BaseUpdater):
    """Makes one update from a list of batches."""

    modifies_objects = reports_any_key = False

    def __init__(
        self, model: Module, optimizer: Optimizer, scaler: GradScaler | None, max_norm: float | None
    ) -> None:
        super().__init__(optimizer, scaler, max_norm)
        self._model = model
        self._replicas: Replicas | None = None
        self._is_checked = False
        self.has_stepped = False
        """Whether the latest iteration has changed the weights."""

    def train_on(
        self, engine: Engine, forward: Callable[..., Any], batches: list[Any], weights: list[float]
    ) -> dict[str, Any]:
        """Returns what it has reported."""
        if self._replicas is None:  # Only now, since the script may shard its model late.
            self._replicas = Replicas(self._model, finds_outer=True)
        replicas, total = self._replicas, math.fsum(weights)
        self._model.train()
        if callable(train := getattr(self._optimizer, "train", None)):  # A schedule-free one.
            train()
        self._optimizer.zero_grad()
        # The sync averages over ranks, so each divides by their mean weight.
        divisor = replicas.mean(total) if replicas else total
        has_weight = bool(total or divisor)  # Only a rank without any waits for its accelerator.
        means, reports = _Means(), engine.loop.reports
        if not self._is_checked:
            forward = functools.partial(checks.check_leaves_gradients, forward, self._parameters())
        for number, (batch, weight) in enumerate(zip(batches, weights, strict=True)):
            if weight or (replicas and has_weight):  # Other ranks wait for this one's passes.
                syncs = number == len(batches) - 1 or ddp.must_sync(replicas.wrappers)
                with nullcontext() if syncs else replicas.without_gradient_sync():
                    reports.batch_weight = weight
                    with nullcontext() if weight else reporting_to(None):
                        means.add(self._add_gradients(forward(batch), weight, divisor), weight)
        reports.batch_weight = total  # For what handlers report about this update.
        if has_weight and not self._is_checked:
            self._check_trains_something()

        own: dict[str, Any] = {}
        if (rate := one_element(self._optimizer.param_groups[0].get("lr"))) is not None:
            own["lr"] = rate
        self.has_stepped = False
        if has_weight:
            scale, norm = self._scale(), self._update()
            self.has_stepped = self._scale() >= scale  # A scaler lowers its scale when it skips.
            if self.has_stepped and norm is not None:  # That of a skipped update is not finite.
                own["grad_norm"] = norm.full_tensor() if fsdp.is_sharded(norm) else norm
        output = means.report(reports, without=own) | own
        report(own, weight=1)
        return output

    def close(self) -> None:
        self._is_checked = False  # A notebook may make its model anew between two runs.

    def _scale(self) -> float:
        """With a scaler, it waits for the accelerator."""
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def _check_trains_something(self) -> None:
        self._is_checked = True
        if all(parameter.grad is None for parameter in self._parameters()):
            warn(
                "the loss depends on none of the optimizer's parameters, so this update changes "
                "nothing. Make the optimizer and the trainer from the model that loss_step calls, "
                "and after fully_shard or anything else that replaces its parameters."
            )

    def _add_gradients(self, output: Any, weight: float, divisor: Any) -> Mapping[Any, Any]:
        loss = checks.loss_of(output)
        is_whole = type(divisor) is float and weight == divisor
        try:
            with nullcontext() if weight else checks.zero_gradients(loss, self._parameters()):
                self._backward(loss if is_whole else loss * (weight / divisor))
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise RuntimeError(
                f"{checks.does_trainers_work('backward')} Or else it uses a tensor from an earlier "
                "batch, such as a hidden state, which needs .detach()."
            ) from error
        return {**output, "loss": loss} if isinstance(output, Mapping) else {"loss": loss}


class UpdateSchedule(Schedule):
    """Steps the scheduler after each update that was not skipped, before any other handler."""

    priority = math.inf
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(self, scheduler: LRScheduler, optimizer: Optimizer, updater: Updater) -> None:
        super().__init__(scheduler, Events.ITERATION_COMPLETED)
        target = getattr(scheduler, "optimizer", None)
        if isinstance(target, Optimizer) and target.param_groups is not optimizer.param_groups:
            raise ValueError(
                "scheduler= sets the rate of another optimizer than the one given. Make it from "
                f"this one: {type(scheduler).__name__}(optimizer, ...)."
            )
        self._updater = updater

    def __call__(self, engine: Engine) -> None:
        if self._updater.has_stepped:
            super().__call__(engine)


class _Means:
    """Of the numbers that `loss_step` returns for the batches of one update."""

    def __init__(self) -> None:
        self._sums: dict[str, Sum] = {}
        self._tensors: set[str] = set()
        self._media: dict[str, Media] = {}

    def add(self, output: Mapping[Any, Any], weight: float) -> None:
        for key, value in output.items() if weight else ():
            if isinstance(value, Media):
                self._media[key] = value
            elif isinstance(key, str) and (number := scalar(value)) is not None:
                self._sums.setdefault(key, Sum()).add(number, weight)
                self._tensors.update([key] * isinstance(value, Tensor))

    def report(self, reports: Reports, without: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the means, each as a tensor if it came as one."""
        means = {}
        for key, each in self._sums.items():
            if key not in without:
                is_on_host = isinstance(each.total, float)
                mean: Any = each.mean() if is_on_host else each.total / each.weight
                if not reports.step_has_reported(key):  # As for any step that does both.
                    report({key: mean}, weight=each.weight)
                is_tensor = is_on_host and key in self._tensors
                means[key] = torch.scalar_tensor(mean, dtype=torch.float64) if is_tensor else mean
        if self._media:
            report(self._media)
        return means
