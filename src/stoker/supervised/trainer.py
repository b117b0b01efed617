"""`create_supervised_trainer`, in which an iteration is one batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from stoker.arguments import check_functions, check_model, check_optimizer, whole_number
from stoker.distributed import ddp, fsdp
from stoker.engine import Engine
from stoker.events import Events, Priority
from stoker.messages import warn
from stoker.reporting.batches import default_weight
from stoker.storage.folder import Name
from stoker.supervised.batches import MODEL_FIX, Device, call_model, preparer, unchanged
from stoker.supervised.loss_step import checked_loss
from stoker.supervised.precision import AmpMode, autocaster, checked_scaler, device_of
from stoker.supervised.replicas import Replicas, refuse_first_fsdp
from stoker.supervised.update import BaseUpdater

_LOSS_FIX = "Return the loss alone, without .item(), and send other values with stoker.report."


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
    """An engine that trains on batches of `(x, y)`, to lower `loss_fn(model(x), y)`.

    An iteration is one batch, also with gradient accumulation. Each step calls `model.train()`.
    To keep a layer in eval mode, override the model's `train`.

    >>> model = torch.nn.Linear(1, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    >>> trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    >>> trainer.run([(torch.ones(4, 1), torch.ones(4, 1))], max_epochs=2).metrics["loss"] < 1e-9
    True

    Args:
        model: It may be compiled, or in DDP or FSDP2. It is never moved.
        optimizer: One whose `step` needs no closure.
        loss_fn: `loss_fn(y_pred, y)` returns the loss.
        device: Where to move batches. With None they stay. Moving reaches into lists, tuples,
            mappings and dataclasses, and calls the `to` of anything that has one. Other values
            stay as they are.
        non_blocking: Is passed to `to`.
        prepare_batch: `(batch) -> (x, y)`, which are then moved. Or
            `(batch, device, non_blocking) -> (x, y)`, which moves them itself. By default the
            batch is the pair.
        model_transform: Makes `y_pred` of the model's output.
        output_transform: Makes `state.output` of `(x, y, y_pred, loss)`. By default that is the
            detached loss, which is reported as `loss`.
        deterministic: True only warns. `Checkpoint` makes a resume exact.
        amp_mode: `torch.float16` or `torch.bfloat16` runs the model and the loss under autocast.
            `"amp"` takes the device's usual type: float16 on CUDA, bfloat16 on the CPU.
        scaler: True, or a `torch.amp.GradScaler`. Float16 needs one. It is `state.scaler`, and
            `Checkpoint` saves it unasked.
        gradient_accumulation_steps: The number of batches in one update. The update is that of
            one batch that holds them all. An epoch's last one takes the batches that are left.
        model_fn: `model_fn(model, x)` calls the model. By default, `model(x)`.
        out: The run's folder or URL, as for `Engine`.
        clip_grad_norm: The largest 2-norm of all the optimizer's gradients together. It is
            applied once for each update, after unscaling.
        config: The run's settings, as for `Engine`.
    """
    check_model(model, MODEL_FIX)
    order = "The order is create_supervised_trainer(model, optimizer, loss_fn)."
    check_optimizer(optimizer, order, needs_lr=False)
    transforms = {"model_transform": model_transform, "output_transform": output_transform}
    check_functions(loss_fn=loss_fn, model_fn=model_fn, **transforms)
    steps, fix = gradient_accumulation_steps, "It counts the batches in one update."
    length = whole_number("gradient_accumulation_steps", steps, 1, fix, bools=False)
    if length > 1 or clip_grad_norm is not None:
        refuse_first_fsdp(model)
    if deterministic:
        warn(
            "deterministic=True has no effect, and can be dropped. For a run that repeats and "
            "resumes exactly, call torch.manual_seed and attach stoker.extensions.Checkpoint."
        )
    prepare = preparer(prepare_batch, device, non_blocking)
    autocast = autocaster(amp_mode, model, device)
    keywords = getattr(loss_fn, "keywords", {})  # Of a partial.
    is_sum = getattr(loss_fn, "reduction", keywords.get("reduction")) == "sum"
    scaling = checked_scaler(scaler, amp_mode, device_of(model, device))
    accumulation = GradientAccumulation(optimizer, scaling, clip_grad_norm, model, length, is_sum)

    def step(engine: Engine, batch: Any) -> Any:
        model.train()
        x, y = prepare(batch)
        size = engine.loop.reports.batch_weight = default_weight((x, y))
        with accumulation.next_batch(engine):
            with autocast():
                y_pred = model_transform(model_fn(model, x))
                loss = checked_loss(loss_fn(y_pred, y), "loss_fn", _LOSS_FIX)
            accumulation.add(engine, loss, size)
        return output_transform(x, y, y_pred, loss)

    trainer = Engine(step, out=out, config=config)
    trainer.extend(accumulation)
    return trainer


class GradientAccumulation(BaseUpdater):
    """Updates after every `length` batches, and when an epoch ends.

    How many samples a group will hold is not known until it ends. So the gradients are always the
    sum over its samples so far, divided by `_divisor`: a guess, corrected before ranks sync. For
    equal batches the guess is right, and the gradients are not touched. A loss that is a sum needs
    no divisor.
    """

    state_key = "Accumulation"
    reports_any_key = False
    priority = 10 * Priority.WRITER  # Whatever runs at an epoch's end sees the updated weights.

    def __init__(
        self,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        max_norm: float | None,
        model: Module,
        length: int,
        loss_is_sum: bool,
    ) -> None:
        super().__init__(optimizer, scaler, max_norm)
        self._replicas, self._length, self._loss_is_sum = Replicas(model), length, loss_is_sum
        self._batches = self._iteration = 0
        self._samples = self._divisor = 0.0
        self._was_loaded = self._is_last = self._syncs = False

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        engine.add_event_handler(Events.EPOCH_STARTED, self._drop_if_stale)
        engine.add_event_handler(Events.TERMINATE_SINGLE_EPOCH | Events.EPOCH_COMPLETED, self._end)

    def next_batch(self, engine: Engine) -> AbstractContextManager[None]:
        """Encloses the forward pass and `add`."""
        if not self._batches:
            self._optimizer.zero_grad()
            self._samples = self._divisor = 0.0
        elif self._was_loaded:
            self._replicas.mark_loaded_gradients()
        self._was_loaded = False
        self._is_last = self._batches + 1 >= self._length or engine.loop.state.is_last_iteration()
        if not self._replicas:
            return nullcontext()
        self._syncs = self._is_last or ddp.must_sync(self._replicas.wrappers)
        return nullcontext() if self._syncs else self._replicas.without_gradient_sync()

    def add(self, engine: Engine, loss: Tensor, size: float) -> None:
        """Take the loss of a batch of `size` samples, and update if the group is then whole."""
        is_last, earlier = self._is_last, self._batches
        self._batches = 0  # If the backward pass fails halfway, the group is given up.
        self._samples += size
        if (earlier or self._length > 1) and not self._loss_is_sum:
            guess = max(self._divisor, self._length * max(size, 1.0))
            if self._syncs and not is_last:
                guess = self._replicas.mean(guess).item()
            divisor = self._true_divisor() if is_last else guess
            if earlier:
                self._divide_by(divisor)
            self._divisor = guess
            loss = loss * (size / divisor)
        self._backward(loss)
        if is_last:
            self._update()
        else:
            self._batches, self._iteration = earlier + 1, engine.state.iteration

    def state_dict(self) -> dict[str, Any]:
        """`Checkpoint` itself saves the gradients that parameters hold."""
        return super().state_dict() | {
            "batches": self._batches,
            "iteration": self._iteration,
            "samples": self._samples,
            "divisor": self._divisor,
            "sharded": fsdp.held_gradients(self._replicas.sharded),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches, self._iteration = state["batches"], state["iteration"]
        self._samples, self._divisor = state["samples"], state["divisor"]
        self._was_loaded = True
        fsdp.set_held_gradients(self._replicas.sharded, state["sharded"])
        is_scaled = self._scaler is not None and self._scaler.is_enabled()
        if self._batches and is_scaled != bool(state["scaler"]):
            raise ValueError(
                f"it was saved {'without' if is_scaled else 'with'} a gradient scaler, inside a "
                "group of batches, so the gradients of that group would be of the wrong size. "
                "Give the trainer the same scaler= as then."
            )
        super().load_state_dict(state)

    def _end(self) -> None:
        """Update with the open group, if the epoch has ended where no step could foresee it."""
        if not self._batches:
            return
        self._batches = 0
        if not self._loss_is_sum:
            self._divide_by(self._true_divisor())
        self._replicas.sync_gradients()
        if self._scaler is not None:  # Once loaded, it refuses to step until it has scaled.
            self._scaler.scale(torch.zeros((), device=self._parameters()[0].device))
        self._update()

    def _drop_if_stale(self, engine: Engine) -> None:
        """Drop an open group, unless this run goes on from the iteration at which it was left."""
        if self._batches and engine.state.iteration != self._iteration:
            self._batches = 0
        if not self._batches:
            fsdp.set_held_gradients(self._replicas.sharded, {})

    def _true_divisor(self) -> float | Tensor:
        """The sync averages over ranks, so each divides by their mean number of samples."""
        if self._replicas:
            mean = self._replicas.mean(self._samples)
            return torch.where(mean > 0, mean, 1.0)
        return self._samples or 1.0

    def _divide_by(self, divisor: float | Tensor) -> None:
        if isinstance(divisor, Tensor) or divisor != self._divisor:
            # A number over a tensor is worked out by a reciprocal, and need not come to 1.
            factor = torch.as_tensor(self._divisor, dtype=torch.float64, device="cpu") / divisor
            held = fsdp.held_gradients(self._replicas.sharded).values()
            own = (p.grad for p in self._parameters() if p.grad is not None)
            for gradient in (*held, *own):
                gradient.mul_(factor if isinstance(divisor, Tensor) else factor.item())
