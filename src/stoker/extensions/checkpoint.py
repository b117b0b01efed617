"""Saves a run, and continues it exactly."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from stoker.arguments import whole_number
from stoker.checkpointing.keeper import Keeper
from stoker.checkpointing.roster import checked_objects
from stoker.distributed.sharding import is_sharded
from stoker.engine.engine import Engine
from stoker.engine.extension import Extension
from stoker.engine.triggers import Trigger, required_trigger
from stoker.events import Priority
from stoker.extensions.fail_on_non_finite import FailOnNonFinite
from stoker.messages import describe
from stoker.storage.checkpoints import FOLDER


class Checkpoint(Extension):
    """Saves the run in `out/checkpoints`, and makes `run` continue from the newest save there.

    It saves on its trigger, when the run finishes, and on SIGTERM or Ctrl-C. Name the models,
    optimizers, schedulers and scalers: the loop, the random streams, the place in the data and
    the handlers' states are saved unasked. The last `keep` checkpoints stay, or all with None.
    With `background`, a copy of the state is written while training goes on::

        trainer = Engine(step, out="runs/digits")
        trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}))
        trainer.run(loader, max_epochs=30)  # Kill it at any moment, and run it again.
    """

    priority = Priority.READER

    def __init__(
        self,
        objects: Mapping[str, Any],
        *,
        trigger: Trigger = (1, "epoch"),
        keep: int | None = 2,
        background: bool = False,
    ) -> None:
        if not isinstance(background, bool):
            raise TypeError(f"background= is {describe(background)}, not True or False.")
        self.trigger = required_trigger(trigger)
        keep = None if keep is None else whole_number("keep", keep, 1)
        self._keeper = Keeper(checked_objects(objects), keep, background, _vet)
        self._run_keeper = self._keeper

    def attach(self, engine: Engine) -> None:
        if engine._running is not None:
            raise RuntimeError("Checkpoint must be attached before run() is called.")
        if any(isinstance(other, Checkpoint) for other in engine._extensions):
            raise ValueError(
                "this engine has a Checkpoint already, and a run is saved as one whole. Name all "
                "the objects in one. To save at other times too, call checkpoint(engine) in a "
                "handler."
            )
        engine.files.claim(FOLDER, self)

    def __call__(self, engine: Engine) -> None:
        """Ask for a checkpoint. It is taken once this iteration's or epoch's handlers have run."""
        self._keeper.ask(engine)


def _vet(engine: Engine, parameters: Mapping[str, torch.Tensor]) -> None:
    """A step may poison the weights and still report a finite loss, which it took before."""
    if not any(isinstance(extension, FailOnNonFinite) for extension in engine._extensions):
        return
    for name, parameter in parameters.items():
        if is_lazy(parameter) or not parameter.requires_grad:
            continue
        values = parameter.detach()
        if (values := values.to_local() if is_sharded(values) else values).numel():  # type: ignore[attr-defined]
            values = torch.view_as_real(values) if values.is_complex() else values
            if not all(math.isfinite(bound) for bound in values.aminmax()):
                raise RuntimeError(
                    f"{name} holds NaN or infinity at iteration {engine.state.iteration}, so it "
                    "is not saved. Try a lower learning rate or gradient clipping."
                )
