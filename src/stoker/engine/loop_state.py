"""Where the loop is."""

from collections.abc import Mapping
from typing import Any

from stoker.engine.state import State


class LoopState:
    """`engine.loop.state`: the counters of `engine.state`, and the position inside the epoch.

    At a safe point this is the loop's whole position. None of it is in local variables.
    """

    def __init__(self, counters: State) -> None:
        self.counters = counters
        self.in_epoch = False
        """EPOCH_STARTED has fired, and EPOCH_COMPLETED's handlers have not all run."""
        self.epoch_iteration = 0  # The iterations that have begun in this epoch.
        self.ends_epoch = False  # The latest step was the last of an epoch of known length.
        self.epochs_are_equal = True  # False once a resume has changed `epoch_length`.

    def is_done(self) -> bool:
        """Between epochs: whether the run has reached its limit."""
        state = self.counters
        if state.max_iters is not None and state.iteration >= state.max_iters:
            return True
        if state.max_epochs is None:
            return False
        length = state.epoch_length if self.epochs_are_equal else None
        has_all_iterations = length is not None and state.iteration >= length * state.max_epochs
        return state.epoch >= state.max_epochs or has_all_iterations

    def is_last_iteration(self) -> bool:
        """Whether the iteration under way is the last of its epoch."""
        return self.epoch_iteration == self.counters.epoch_length

    def is_broken_off(self) -> bool:
        """Whether a run of several epochs has ended by an error, with iterations of one to go."""
        state = self.counters
        is_short = not state.epoch_length or state.iteration < state.epoch * state.epoch_length
        has_more = self.in_epoch and not self.is_last_iteration() and is_short
        return has_more and state.max_epochs not in (None, 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": int(self.counters.iteration),
            "epoch": int(self.counters.epoch),
            "epoch_length": self.counters.epoch_length,
            "epochs_are_equal": self.epochs_are_equal,
            "in_epoch": self.in_epoch,
            "position": self.epoch_iteration,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in ("iteration", "epoch", "epoch_length"):
            setattr(self.counters, name, saved[name])
        self.epochs_are_equal, self.in_epoch = saved["epochs_are_equal"], saved["in_epoch"]
        self.epoch_iteration = saved["position"]
        self.ends_epoch = self.in_epoch and self.is_last_iteration()
