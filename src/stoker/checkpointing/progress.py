"""Saves and loads the engine itself: its loop, its limits, its reports and `engine.state`."""

from collections.abc import Mapping
from typing import Any, Literal

from stoker.checkpointing.attributes import StateAttributes, encode_savable
from stoker.checkpointing.serialization import copied, decode
from stoker.engine import Engine, State

Status = Literal["running", "completed", "stopped"]

_LARGEST_OUTPUT, _LARGEST_BATCH = 2**20, 2**26


class Progress:
    """Made when `run` is called, so that it can tell the script's limits from the run's."""

    def __init__(self, engine: Engine, attributes: StateAttributes) -> None:
        self._limits = [engine.state.max_epochs, engine.state.max_iters]
        self._epoch_length = engine.state.epoch_length
        self._attributes = attributes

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
            "metrics": encode_savable(state.metrics, _LARGEST_BATCH),
            "attributes": self._attributes.save(engine),
            "latest": encode_savable(latest, _LARGEST_BATCH if needs_batch else _LARGEST_OUTPUT),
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
        state.metrics.update(decode(copied(saved["metrics"])))
        engine.loop.reports.load_state_dict(saved)
        self._attributes.load(state, saved["attributes"])
        latest = decode(saved["latest"])
        state.output, state.batch = latest.get("output"), latest.get("batch")


def rescaled(position: int, old_length: int | None, new_length: int) -> int:
    return min(position, new_length) if not old_length else position * new_length // old_length


def room_left(state: State, in_epoch: bool) -> int:
    """Positive if the limit lies ahead, 0 if the run is just there, negative if it is past it."""
    if state.max_iters is not None:
        return state.max_iters - state.iteration
    room = (state.max_epochs or 0) - state.epoch
    return room + (in_epoch and room >= 0)
