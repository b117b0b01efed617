"""What `Evaluate`, `KeepBest`, `evaluate` and `predict` take as their model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from stoker.checkpointing.modules import set_modes
from stoker.engine import Engine
from stoker.extensions.ema import EMA
from stoker.messages import describe

ModelLike = Module | EMA | Iterable[Module | EMA | Optimizer] | None


class EvaluatedModel:
    """Modules, with the averages and optimizers that hold other weights for evaluating them."""

    def __init__(self, given: Any, fix: str) -> None:
        members = list(given.values()) if isinstance(given, dict) else given
        if not isinstance(members, list | tuple | set | Iterator):
            members = [] if given is None else [given]
        self.modules: list[Module] = []
        self.averages: list[EMA] = []
        self.optimizers: list[Any] = []
        for member in members:
            if isinstance(member, EMA):
                self.averages.append(member)
                member = member.model
            if isinstance(member, Module):
                self.modules += [] if member in self.modules else [member]
            elif all(hasattr(member, name) for name in ("param_groups", "train", "eval")):
                self.optimizers.append(member)
            else:
                raise TypeError(
                    f"the model is {describe(given)}, not a module, an EMA or a list of them. An "
                    f"optimizer may be in the list if it has train() and eval(). {fix}"
                )

    def attach(self, engine: Engine) -> None:
        for average in self.averages:
            average.save_with(engine)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the modules have the weights to evaluate."""
        with ExitStack() as undo:
            for optimizer in self.optimizers:
                if optimizer.param_groups[0].get("train_mode", True):  # As schedulefree keeps it.
                    optimizer.eval()
                    undo.callback(optimizer.train)
            for average in self.averages:
                undo.enter_context(average.applied())
            yield

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        modes = {layer: layer.training for module in self.modules for layer in module.modules()}
        try:
            for module in self.modules:
                module.eval()
            yield
        finally:
            set_modes(modes)
