"""Steps a learning-rate scheduler."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stoker.engine import Engine, Extension, Trigger, is_same_trigger
from stoker.events import Events
from stoker.messages import describe, warn

_EACH_ITERATION = ((1, "iteration"), Events.ITERATION_COMPLETED)


class Schedule(Extension):
    """Calls `scheduler.step()` on a trigger. `Checkpoint` saves the scheduler with it.

    A second `Schedule` with the same kind of scheduler, optimizer and trigger warns, since the
    rate would be stepped twice.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    >>> halving = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    >>> trainer = Engine(lambda batch: optimizer.step())
    >>> trainer.extend(Schedule(halving, (1, "epoch")))
    >>> _ = trainer.run(range(10), max_epochs=2)
    >>> optimizer.param_groups[0]["lr"]
    0.25

    Args:
        scheduler: One of torch's, but not `ReduceLROnPlateau`: use `ReduceOnPlateau` for that.
        trigger: When to step it. There is no default, because `(1, "epoch")` suits schedulers
            such as `StepLR`, and `(1, "iteration")` those such as `OneCycleLR`.
    """

    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(self, scheduler: LRScheduler, trigger: Trigger) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError(
                "torch's ReduceLROnPlateau needs a value at each step. Use "
                'ReduceOnPlateau(optimizer, minimize="val/loss"), which takes the same settings.'
            )
        if isinstance(scheduler, Optimizer | type) or not hasattr(scheduler, "step"):
            raise TypeError(
                f"Schedule takes a scheduler, such as StepLR(optimizer, 10), not "
                f"{describe(scheduler)}."
            )
        if trigger is None:
            raise ValueError(
                'Schedule needs a trigger: (1, "epoch") for schedulers such as StepLR, and '
                '(1, "iteration") for those such as OneCycleLR.'
            )
        self._scheduler, self.trigger = scheduler, trigger
        self.state_key = f"{self.state_key or type(self).__name__}({type(scheduler).__name__})"

    def attach(self, engine: Engine) -> None:
        if any(isinstance(other, Schedule) and self._repeats(other) for other in engine.extensions):
            warn(
                f"this engine has a Schedule of a {type(self._scheduler).__name__} on the same "
                "optimizer and trigger already, so the rate will be stepped twice. If a "
                "notebook's cell has run again, run the cell that makes the engine first. "
                "create_trainer steps its scheduler= itself."
            )

    def __call__(self, engine: Engine) -> None:
        self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scheduler.load_state_dict(state["scheduler"])

    def _repeats(self, other: "Schedule") -> bool:
        schedulers = (self._scheduler, other._scheduler)  # noqa: SLF001
        kinds = [(type(each), id(getattr(each, "optimizer", each))) for each in schedulers]
        triggers = (self.trigger, other.trigger)
        if all(any(is_same_trigger(it, each) for each in _EACH_ITERATION) for it in triggers):
            return kinds[0] == kinds[1]
        return kinds[0] == kinds[1] and is_same_trigger(*triggers)
