"""The base class of extensions."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from stoker.engine.hook import RunHook
from stoker.engine.triggers import Trigger
from stoker.events import Priority

if TYPE_CHECKING:
    from stoker.engine.engine import Engine

Part = Literal["data", "step"]


def _through_extend(method: Callable[[Any, "Engine"], None]) -> Callable[[Any, "Engine"], None]:
    """Make `extension.attach(engine)`, a habit from Ignite, mean `engine.extend(extension)`.

    Otherwise it would run only the subclass's method, and silently leave out the trigger.
    """

    @functools.wraps(method)
    def attach(self: "Extension", engine: "Engine") -> None:
        if engine.dispatcher.attaching is not self:
            engine.extend(self)
        else:
            method(self, engine)

    return attach


class Extension:
    """A handler that brings its own trigger, priority and state. Every member is optional.

    Attach one with `engine.extend`. `Checkpoint` saves its `state_dict` unasked, and goes by what
    it declares on its class or on the object. It can use the engine's `listen`, `defer`,
    `handlers` and `reported_keys`, a `Window` for means of its own, and `engine.files`:

    - `claim(name, self)`, in `attach`, raises if the engine has no folder or the name is taken.
    - `write(name)` gives a binary file that replaces `out/name` atomically when its `with` block
      ends. Another run's file of that name is moved into `out/earlier` first.
    - `set_aside(name)` moves another run's file now, and `keep(name)` declares it this run's own.
    - `path(name)` and `root` are absolute paths. For a run at a URL, they are in its local folder.
    - `is_writer` is false on all ranks but the first. There `write` discards what it gets, and
      `set_aside` does nothing.

    >>> from stoker import Engine, Window
    >>> class StopBelow(Extension):
    ...     trigger = (2, "iteration")
    ...     priority = Priority.READER
    ...
    ...     def attach(self, engine):
    ...         self.window = Window()
    ...         engine.listen(self.window.add, "loss")
    ...
    ...     def __call__(self, engine):
    ...         if self.window.means()["loss"] < 1:
    ...             engine.terminate()
    ...         self.window.clear()
    >>> engine = Engine(lambda batch: {"loss": batch})
    >>> engine.extend(StopBelow())
    >>> engine.run([3, 2, 1, 0, 5, 5]).iteration
    4
    """

    name: str = "Extension"
    """What messages call it. By default, its class's name."""
    trigger: Trigger | None = (1, "epoch")
    """When the engine calls it. With None, only what `attach` has added runs."""
    priority: float = Priority.EDITOR
    """Its place among an event's handlers, and that of its methods if they are attached too."""

    state_key: str | None = None
    """What checkpoints know its state by. If you rename the class, set this to the old name.

    By default it is the class's name, and `name` if that differs. The monitors add the key that
    they watch, and `Schedule` its kind of scheduler.
    """
    state_is_shared = False
    """Whether its state is the same on all ranks. If so, rank 0's is saved, and all get it back."""
    runs_on_resume = True
    """Whether a trigger of STARTED calls it again when a saved run is resumed.

    The built-in extensions say False. A subclass that overrides `__call__` does not inherit that.
    """
    modifies_objects = True
    """Whether the handlers that `attach` adds may change the model or another saved object."""
    reports_any_key = True
    """False if it never reports, or if it is a WRITER that reports the same keys in every call."""
    owned_data: Iterable[Any] | None = None
    """Data that it reads itself. Checkpoints hold what the run changes on that data."""
    owned_files: Sequence[str | os.PathLike[str]] = ()
    """Files or folders in `out` that it replaces whole. Checkpoints hold and restore them."""
    timed_keys: Sequence[str] = ()
    """Those that it reports from the clock. They are outside the promise of the same log."""
    wants_to_stop = False
    """Whether it has ended the run, and would do so again with its present settings."""
    run_hook: RunHook | None = None
    """How it saves and resumes the whole run, if it does. An engine has at most one."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls) and cls.name in [base.__name__ for base in cls.__mro__]:
            cls.name = cls.__name__
        if "attach" in vars(cls):
            cls.attach = _through_extend(cls.attach)  # type: ignore[method-assign]
        # A subclass's own code is not covered by what its base has declared.
        cls.modifies_objects = vars(cls).get("modifies_objects", True)
        cls.reports_any_key = vars(cls).get("reports_any_key", True)
        if "checkpoint_state" not in vars(cls) and "state_dict" in vars(cls):
            cls.checkpoint_state = Extension.checkpoint_state  # type: ignore[method-assign]
        if "__call__" in vars(cls):
            cls.runs_on_resume = vars(cls).get("runs_on_resume", True)

    def __call__(self, engine: "Engine") -> None:
        """Do the work. The engine calls this on the trigger."""

    @_through_extend
    def attach(self, engine: "Engine") -> None:
        """Check the engine, and listen to more events or to reports. `extend` calls this once.

        What it adds is removed with the extension. Keep the engine only as a `weakref.proxy`, or
        the two form a cycle.
        """

    def wrap(self, part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
        """What the loop is to call in place of the step, or of a function that gets data."""
        return function

    def close(self) -> None:
        """Release or flush. Called however a run ends, but not when `interrupt` pauses it."""

    def state_dict(self) -> dict[str, Any]:
        """Its progress, not its settings, as plain data that loads with `weights_only=True`."""
        return {}

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint saves, if there is a cheaper way to it than `state_dict`."""
        return self.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the progress that `state_dict` gave."""

    def before_save(self, engine: "Engine", parameters: Mapping[str, Tensor]) -> None:
        """Check the parameters of `Checkpoint`'s objects, by name. Raise to prevent the save."""

    def after_new_schedule(self, optimizer: Any, new_rates: Sequence[bool | None]) -> None:
        """A resume with changes has worked out the optimizer's rates anew, from the script's.

        `new_rates` says of each group whether its base rate is new, or None if it was left alone.
        """

    def after_resume(self, engine: "Engine") -> None:
        """Called on a resume, after STARTED's handlers, once the saved state is final."""

    def after_loading_finished_run(self, engine: "Engine") -> None:
        """Called on the rank that writes, if `run` finds nothing left to do. No event fires."""
