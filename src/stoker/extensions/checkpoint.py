"""Saves a run, and continues it exactly."""

import weakref
from collections.abc import Mapping
from typing import Any

from stoker.arguments import whole_number
from stoker.checkpointing.discovery import checked_objects
from stoker.checkpointing.manager import CheckpointManager
from stoker.engine import Engine, Extension, Trigger, required_trigger
from stoker.events import Priority
from stoker.messages import describe
from stoker.storage.checkpoints import FOLDER


class Checkpoint(Extension):
    """Saves the run in `out/checkpoints`, and makes `run` continue from the newest save there.

    It saves on its trigger, when the run finishes, and on SIGTERM or Ctrl-C. Name the models,
    optimizers, schedulers and scalers: the loop, the RNG state, the position in the data and
    the handlers' states are saved unasked. The last `keep` checkpoints stay, or all with None.
    With `background`, a copy of the state is written while training goes on::

        trainer = Engine(step, out="runs/digits")
        trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}))
        trainer.run(loader, max_epochs=30)  # Kill it at any moment, and run it again.
    """

    priority = Priority.READER
    runs_on_resume = modifies_objects = reports_any_key = False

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
        self._control: Any = None
        self.run_hook = CheckpointManager(checked_objects(objects), keep, background)

    def attach(self, engine: Engine) -> None:
        engine.files.claim(FOLDER, self)
        self._control = weakref.proxy(engine.control)  # An evaluator's handler may call it too.

    def __call__(self, engine: Engine) -> None:
        """Ask for a save. It follows once all handlers of this iteration or epoch have run."""
        (self._control or engine.control).request("save")
