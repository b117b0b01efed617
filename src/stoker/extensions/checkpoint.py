"""Saves a run, and continues it exactly."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stoker.arguments import check_flags, whole_number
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

    Killed at any moment and started again, a run ends with the same bits in its weights and the
    same rows in its log, apart from `elapsed_time`. Attaching a `Checkpoint` changes no result.

    >>> import tempfile, torch
    >>> from stoker import Engine
    >>> def script(out, max_epochs):
    ...     total = torch.zeros(())
    ...     def step(batch):
    ...         total.add_(batch)
    ...     trainer = Engine(step, out=out)
    ...     trainer.extend(Checkpoint({"total": total}))
    ...     trainer.run([1.0, 2.0], max_epochs=max_epochs)
    ...     return total
    >>> with tempfile.TemporaryDirectory() as out:
    ...     script(out, max_epochs=1), script(out, max_epochs=2)  # The second trains one epoch.
    (tensor(3.), tensor(6.))

    **What is saved.** Besides the named `objects`:

    - The loop's counters, the position in the data, the open means and `state.metrics`.
    - The RNG state of torch (on the CPU and accelerators), NumPy and `random`.
    - What the run has changed on `engine.state`, on named objects, on the data and on `Evaluate`'s
      data. The attributes in `state_dict_user_keys` are saved even if they have not changed.
    - Each extension and handler of this engine that has state, and the owners of bound methods
      such as `scheduler.step`. Name those of an evaluator yourself.
    - `KeepBest`'s files or folders. After a resume they are as they were at that save.
    - Each module's `training` flag and each parameter's `requires_grad`.
    - Gradients, in the middle of gradient accumulation, or when Stoker cannot tell that they will
      be set to None.

    If an optimizer steps while it, its parameters or its scheduler are not saved, that step warns.

    **When.** The trigger, or `checkpoint(engine)` in a handler, only asks for a save. Stoker saves
    after all of the iteration's handlers have run. On an epoch's last iteration, it also waits for
    the epoch's handlers. It saves when the run finishes too, and just before, if you have handlers
    on `COMPLETED`. If these change the objects, as by loading the best weights, both checkpoints
    stay, and a longer run starts from the earlier one. With `FailOnNonFinite` attached, parameters
    that hold NaN or infinity raise instead of being saved.

    **Signals.** SIGTERM and Ctrl-C let the iteration or the epoch's handlers finish. Stoker then
    saves, calls any handler that the script had for the signal, and raises `SystemExit(143)` or
    `KeyboardInterrupt`, which `EXCEPTION_RAISED` handlers do not see. A second Ctrl-C stops at
    once. A job scheduler's grace period needs room for one evaluation and one save.

    A signal to the whole process group spares the workers of a `DataLoader` that is given to `run`
    or `Evaluate`, which end with their parent. It kills those of a loader that you iterate
    yourself. The run then ends without saving, and goes on from its last checkpoint.

    Args:
        objects: By name: models, optimizers, schedulers, gradient scalers, and anything else with
            `state_dict` and `load_state_dict`. Also tensors, random generators, loaders that you
            read yourself, lists, dicts and objects of your own. A `state_dict` may hold tensors,
            NumPy values, numbers, strings, bytes, lists, tuples, sets and dicts. Anything else is
            an error at the first save, which names the object and the key. In a handler that you
            did not name, such an entry stays as the script has it.
        trigger: When to save.
        keep: How many iterations' checkpoints stay. An older one is deleted only when the new one
            has been written, synced and read back. With None all stay, and no later run prunes
            them.
        background: Copy the state into reused host buffers, and write it in a thread. That costs
            one more copy of the state in memory. If a write has not ended when the next is due,
            the loop waits. A failed write is raised after the iteration that is running, and `run`
            does not return before the write has ended.
        keep_every: A trigger for checkpoints that no run prunes, as points to branch from.
        start_from: The folder or URL of another run, or of one of its checkpoints. If `out` has no
            checkpoint yet, the run begins there as a branch, with changes allowed.
        allow_changes: With False, another `config` is an error, and optimizers and schedulers are
            restored whole, with a warning if the script's settings differ. With True, what the
            script has changed since its last start applies, and is printed and recorded. A list of
            dotted keys or globs, such as `["optim.lr", "log_*"]`, does the same, but a difference
            in any other key of the config is still an error. A key covers all that is nested in it.
        ignore: Paths or globs, such as `["timer*"]`, of values that are neither saved unasked nor
            warned about.
    """

    priority = Priority.READER
    runs_on_resume = modifies_objects = reports_any_key = False

    RESUMED = CheckpointEvents.RESUMED
    """The event after `STARTED`, when a resume or a branch has loaded everything.

    What its handlers report is dropped, and what they draw from the global generators is undone,
    since a kill changes how often they run.
    """
    SAVED = CheckpointEvents.SAVED
    """The event when a checkpoint is whole. Its handlers are treated as those of `RESUMED` are.

    A handler such as `upload(path)` or `upload(engine, path)` gets the checkpoint's folder, in the
    loop's thread. After a write in the background, the event fires at the end of the iteration
    that is running, or on several ranks before the next save.
    """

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
        check_flags(background=background)
        self.trigger = required_trigger(trigger)
        self._keep_every = None if keep_every is None else checked_trigger("keep_every", keep_every)
        if not isinstance(allowed := allow_changes, bool):
            allowed = _patterns("allow_changes", allow_changes, 'True, or keys such as ["lr"]')
        options = Options(
            None if keep is None else whole_number("keep", keep, 1),
            background,
            _source(start_from),
            allowed,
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
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = list(given) if is_several else [given]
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
