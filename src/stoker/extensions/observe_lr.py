"""Reports the learning rate."""

import torch

from stoker.engine.engine import Engine
from stoker.engine.extension import Extension
from stoker.events import Events, Priority
from stoker.extensions.arguments import check_optimizer
from stoker.reporting.reports import report


class ObserveLR(Extension):
    """Reports the rate of each iteration as `lr`, or `lr/0`, `lr/1`, ... for several groups.

    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    >>> trainer = Engine(lambda batch: None)
    >>> trainer.extend(ObserveLR(optimizer))
    >>> trainer.run(range(3)).metrics
    {'lr': 0.1}
    """

    # The event, not a tuple: it has to come before any scheduler, also on an epoch's last step.
    trigger = Events.ITERATION_COMPLETED
    priority = Priority.WRITER

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        check_optimizer(self, optimizer)
        self._optimizer = optimizer

    def __call__(self, engine: Engine) -> None:
        groups = self._optimizer.param_groups
        if len(groups) == 1:
            report({"lr": groups[0]["lr"]}, weight=1)
        else:
            report({f"lr/{i}": group["lr"] for i, group in enumerate(groups)}, weight=1)
