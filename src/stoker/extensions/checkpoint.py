"""Saves a run, and continues it exactly."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stoker.arguments import whole_number
from stoker.checkpointing.discovery import checked_objects
from stoker.checkpointing.manager import CheckpointEvents, CheckpointManager, Options
from stoker.checkpointing.verifying import VerifyingManager
from stoker.engine import Engine, Extension, Trigger, checked_trigger, required_trigger
from stoker.events import Priority
from stoker.messages import describe
from stoker.storage.remote import check_back_end
from stoker.storage.urls import path_or_url
from stoker.verification import current_plan


class Checkpoint(Extension):
    """Saves the run in `out/checkpoints`, and makes `run` continue from the newest save there.

    It saves on its trigger, when the run finishes, and on SIGTERM or Ctrl-C. Name the models,
    optimizers, schedulers and scalers, and any list, dict or object that the run changes: the loop,
    the RNG state, the data and `engine.state` are saved unasked. A resume names whatever else the
    run had changed, unless its path matches a pattern in `ignore`::

        trainer = Engine(step, out="runs/digits")
        trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}))
        trainer.run(loader, max_epochs=30)  # Kill it at any moment, and run it again.

    The last `keep` checkpoints stay, or all with None, and so do those of the trigger `keep_every`.
    With `background`, a copy of the state is written while training goes on.

    With `allow_changes`, what the script has changed since its last start applies, such as a new
    rate or schedule. It is True, or lists the keys of the engine's `config` that may differ. With
    `start_from`, a run that has no checkpoint yet begins at another run's, with changes allowed.
    """

    priority = Priority.READER
    runs_on_resume = modifies_objects = reports_any_key = False

    RESUMED = CheckpointEvents.RESUMED
    """Fires when a resume or a branch has loaded everything, before its first step."""
    SAVED = CheckpointEvents.SAVED
    """Fires when a checkpoint is whole. A handler that has a parameter for it gets its path."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        *,
        trigger: Trigger = (1, "epoch"),
        keep: int | None = 2,
        background: bool = False,
        keep_every: Trigger | None = None,
        start_from: str | os.PathLike[str] | None = None,
        allow_changes: bool | Iterable[str] = False,
        ignore: Iterable[str] = (),
    ) -> None:
        if not isinstance(background, bool):
            raise TypeError(f"background= is {describe(background)}, not True or False.")
        self.trigger = required_trigger(trigger)
        self._keep_every = None if keep_every is None else checked_trigger("keep_every", keep_every)
        if not isinstance(allow_changes, bool):
            allow_changes = _patterns(
                "allow_changes", allow_changes, 'True, or keys such as ["lr"]'
            )
        options = Options(
            None if keep is None else whole_number("keep", keep, 1),
            background,
            _source(start_from),
            allow_changes,
            _patterns("ignore", ignore, 'paths such as ["timer*"]'),
        )
        self._control: Any = None
        named, plan = checked_objects(objects), current_plan()
        self.run_hook: CheckpointManager = (
            CheckpointManager(named, options)
            if plan is None
            else VerifyingManager(named, options, plan)
        )

    def attach(self, engine: Engine) -> None:
        self.run_hook.attach(engine)
        self._control = weakref.proxy(engine.control)  # An evaluator's handler may call it too.
        if self._keep_every is not None:
            engine.add_event_handler(self._keep_every, self.run_hook.keep_next)

    def __call__(self, engine: Engine) -> None:
        """Ask for a save. It follows once all handlers of this iteration or epoch have run."""
        (self._control or engine.control).request("save")


def _patterns(name: str, given: Any, expected: str) -> list[str]:
    patterns = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name}= is {describe(given)}, not {expected}.")
    return patterns


def _source(start_from: Any) -> str | Path | None:
    if not isinstance(start_from, str | os.PathLike | None):
        raise TypeError(
            f"start_from= is {describe(start_from)}, not the folder of a run or of a checkpoint."
        )
    source = None if start_from is None else path_or_url(start_from)
    if isinstance(source, str):
        check_back_end(source)
    return source.absolute() if isinstance(source, Path) else source
