"""Reports the learning rate."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from stoker.arguments import check_optimizer
from stoker.engine import Engine, Extension
from stoker.events import Events, Priority
from stoker.reporting.reports import report
from stoker.torch_internals import takes_step_hooks


class ObserveLR(Extension):
    """Reports the learning rate that each iteration used. A row of the log holds its mean.

    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    >>> trainer = Engine(lambda batch: None)
    >>> trainer.extend(ObserveLR(optimizer))
    >>> trainer.run(range(3)).metrics
    {'lr': 0.1}

    Args:
        optimizer: With one parameter group the key is `lr`. With several, `lr/0`, `lr/1`, ...
    """

    # The event, not a tuple: it has to come before any scheduler, also on an epoch's last step.
    trigger = Events.ITERATION_COMPLETED
    priority = Priority.WRITER
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        check_optimizer(optimizer)
        self._optimizer = optimizer
        self._used: list[Any] | None = None  # In this iteration's update, if it had one.
        self._hook: RemovableHandle | None = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._watch)

    def __call__(self, engine: Engine) -> None:
        rates, self._used = self._used or self._rates(), None
        if len(rates) == 1:
            report({"lr": rates[0]}, weight=1)
        else:
            report({f"lr/{i}": rate for i, rate in enumerate(rates)}, weight=1)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = self._used = None

    def _watch(self) -> None:
        """Note the rate at each update: a step that also steps its scheduler changes it after."""
        self.close()
        # On another trigger, the last update's rate may be long out of date.
        is_prompt = self.trigger is ObserveLR.trigger
        if is_prompt and takes_step_hooks(self._optimizer):
            self._hook = self._optimizer.register_step_pre_hook(self._note)

    def _note(self, *step: object) -> None:
        if not torch.compiler.is_compiling():
            self._used = [r.clone() if isinstance(r, torch.Tensor) else r for r in self._rates()]

    def _rates(self) -> list[Any]:
        return [group["lr"] for group in self._optimizer.param_groups]
