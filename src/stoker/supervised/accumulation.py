"""Gradient accumulation: a group of batches gives the gradients of one large batch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from stoker.distributed import ddp, fsdp
from stoker.engine import Engine, Extension
from stoker.events import Events, Priority
from stoker.supervised.replicas import Replicas
from stoker.supervised.update import Update


class GradientAccumulation(Extension):
    """Updates after every `length` batches, and when an epoch ends.

    How many samples a group will hold is not known until it ends. So the gradients are always the
    sum over its samples so far, divided by `_divisor`: a guess, corrected before ranks sync. For
    equal batches the guess is right, and the gradients are not touched.

    It is attached without accumulation too, so that the gradient scaler is saved.
    """

    trigger = None
    state_key = "Accumulation"
    reports_any_key = False
    priority = 10 * Priority.WRITER  # Whatever runs at an epoch's end sees the updated weights.

    def __init__(self, update: Update, replicas: Replicas, length: int, loss_is_sum: bool) -> None:
        self._update, self._replicas = update, replicas
        self._length, self._loss_is_sum = length, loss_is_sum
        self._batches = self._iteration = 0
        self._samples = self._divisor = 0.0
        self._was_loaded = self._is_last = self._syncs = False

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._drop_if_stale)
        engine.add_event_handler(Events.TERMINATE_SINGLE_EPOCH | Events.EPOCH_COMPLETED, self._end)

    def next_batch(self, engine: Engine) -> AbstractContextManager[None]:
        """Encloses the forward pass and `add`."""
        if not self._batches:
            self._update.begin()
            self._samples = self._divisor = 0.0
        elif self._was_loaded:
            self._replicas.mark_loaded_gradients()
        self._was_loaded = False
        self._is_last = self._batches + 1 >= self._length or engine.loop.state.is_last_iteration()
        self._syncs = bool(self._replicas) and (
            self._is_last or ddp.must_sync(self._replicas.wrappers)
        )
        if self._replicas and not self._syncs:
            return self._replicas.without_gradient_sync()
        return nullcontext()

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
        self._update.backward(loss)
        if is_last:
            self._update.apply()
        else:
            self._batches, self._iteration = earlier + 1, engine.state.iteration

    def state_dict(self) -> dict[str, Any]:
        """`Checkpoint` itself saves the gradients that parameters hold."""
        scaler = self._update.scaler
        return {
            "batches": self._batches,
            "iteration": self._iteration,
            "samples": self._samples,
            "divisor": self._divisor,
            "sharded": fsdp.held_gradients(self._replicas.sharded),
            "scaler": {} if scaler is None else scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches, self._iteration = state["batches"], state["iteration"]
        self._samples, self._divisor = state["samples"], state["divisor"]
        self._was_loaded = True
        fsdp.set_held_gradients(self._replicas.sharded, state["sharded"])
        scaler, saved = self._update.scaler, state["scaler"]
        is_scaled = scaler is not None and scaler.is_enabled()
        if self._batches and is_scaled != bool(saved):
            raise ValueError(
                f"it was saved {'with' if saved else 'without'} a gradient scaler, inside a group "
                "of batches, so the gradients of that group would be of the wrong size."
            )
        if scaler is not None and saved:
            scaler.load_state_dict(saved)

    def _end(self) -> None:
        """Update with the open group, if the epoch has ended where no step could foresee it."""
        if not self._batches:
            return
        self._batches = 0
        if not self._loss_is_sum:
            self._divide_by(self._true_divisor())
        self._replicas.sync_gradients()
        self._update.initialize_scaler(self._update.parameters()[0].device)
        self._update.apply()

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
            own = (p.grad for p in self._update.parameters() if p.grad is not None)
            for gradient in (*held, *own):
                gradient.mul_(factor if isinstance(divisor, Tensor) else factor.item())
