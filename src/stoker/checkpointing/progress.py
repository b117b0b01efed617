"""Saves and loads the engine itself: its loop, its limits and its reports."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from stoker.checkpointing.serialization import copied, encode, leaves, restored
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Engine, State

Status = Literal["running", "completed", "stopped"]

_LARGEST_OUTPUT, _LARGEST_BATCH = 2**20, 2**26


class Progress:
    """Made when `run` is called, so that it can tell the script's limits from the run's."""

    def __init__(self, engine: Engine) -> None:
        self._limits = [engine.state.max_epochs, engine.state.max_iters]
        self._epoch_length = engine.state.epoch_length

    def save(self, engine: Engine, needs_batch: bool) -> dict[str, Any]:
        """`needs_batch`: handlers may run before another batch is fetched."""
        state = engine.state
        latest = {"output": state.output, "batch": state.batch if needs_batch else None}
        return {
            **engine.loop.state.state_dict(),
            **engine.loop.reports.state_dict(),
            **engine.control.state_dict(),
            "limits": [state.max_epochs, state.max_iters],
            "given": {"limits": self._limits, "epoch_length": self._epoch_length},
            "metrics": _savable(state.metrics, _LARGEST_BATCH),
            "latest": _savable(latest, _LARGEST_BATCH if needs_batch else _LARGEST_OUTPUT),
        }

    def load_position(
        self, engine: Engine, saved: Mapping[str, Any], is_same_data: bool = True
    ) -> None:
        """The limits and the epoch's length are the script's, if it has changed them."""
        position, then = dict(saved), saved["epoch_length"]
        if (length := self._epoch_length or (then if is_same_data else None)) != then:
            position |= {"epoch_length": length, "epochs_are_equal": False}
            if length is not None:
                position["position"] = rescaled(saved["position"], then, length)
        engine.loop.state.load_state_dict(position)
        # Unless the script has new limits, take the saved ones: a handler may have moved them.
        limits = saved["limits"] if self._limits == saved["given"]["limits"] else self._limits
        engine.state.max_epochs, engine.state.max_iters = limits

    def load_values(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        state = engine.state
        state.metrics.clear()
        state.metrics.update(restored(saved["metrics"]))
        engine.loop.reports.load_state_dict(saved)
        latest = restored(saved["latest"])
        state.output, state.batch = latest.get("output"), latest.get("batch")


def rescaled(position: int, old_length: int | None, new_length: int) -> int:
    return min(position, new_length) if not old_length else position * new_length // old_length


def limit_of(state: State) -> tuple[str, str]:
    """The names of the limit that ends the run, and of the counter that it limits."""
    return ("max_epochs", "epoch") if state.max_iters is None else ("max_iters", "iteration")


def room_left(state: State, in_epoch: bool) -> int:
    """Positive if the limit lies ahead, 0 if the run is just there, negative if it is past it."""
    if state.max_iters is not None:
        return state.max_iters - state.iteration
    room = (state.max_epochs or 0) - state.epoch
    return room + (in_epoch and room >= 0)


def _savable(values: Mapping[Any, Any], most_bytes: int) -> dict[Any, Any]:
    """Encoded copies of those values that are small and can be saved. The others are left out."""
    kept: dict[Any, Any] = {}
    for key, value in values.items():
        try:
            plain = encode({key: value})
        except (TypeError, RecursionError):
            continue
        tensors = [leaf for leaf in leaves(plain) if isinstance(leaf, Tensor)]
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if size <= most_bytes and not any(map(is_sharded, tensors)):
            kept |= copied(plain)  # A view would save all of its base.
    return kept
