"""`Checkpoint`'s hook into the run: locks its folder, resumes it, and decides when to save."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stoker.checkpointing.attributes import StateAttributes
from stoker.checkpointing.discovery import plain_handlers
from stoker.checkpointing.files import Contents
from stoker.checkpointing.objects import SavedObjects
from stoker.checkpointing.optimizer_watcher import OptimizerWatcher
from stoker.checkpointing.progress import Status
from stoker.checkpointing.resume import Resume
from stoker.checkpointing.run_state import RunState
from stoker.checkpointing.signals import Signals
from stoker.checkpointing.writer import Writer
from stoker.engine import Engine, RunHook, StopRequest
from stoker.events import Events
from stoker.messages import say
from stoker.storage import checkpoints


class CheckpointManager(RunHook):
    """With several ranks, each has one, and the loop calls them all at the same points."""

    def __init__(self, objects: Mapping[str, Any], keep: int | None, background: bool) -> None:
        self._objects, self._attributes = SavedObjects(objects), StateAttributes()
        self._writer = Writer(keep, background)
        self._newest: str | None = None  # As this process last saw the folder.
        self._is_in_memory = False  # The objects are those of `_newest`, a finished run.
        self._resume: Resume | None = None
        self._unwritten: Contents | None = None

    @contextmanager
    def enclose(self, engine: Engine) -> Iterator[None]:
        signals = self._signals = Signals(functools.partial(engine.control.request, "suspend"))
        self._is_saved = False
        try:
            with _locked(engine), ExitStack() as stack:
                self._look_at_folder(engine)
                self._earlier_data: object = engine.state.dataloader
                stack.enter_context(signals.caught())
                self._watcher = stack.enter_context(OptimizerWatcher(engine, self._objects))
                stack.callback(self._clean_up, engine)
                yield
        except StopRequest:
            if not self._signal(engine):
                raise
        except Exception as error:
            if not self._signal(engine):
                raise
            say(f"The run could not be saved after the signal: {type(error).__name__}: {error}")
        if signal := self._signal(engine):
            if engine.files.is_writer:
                say(self._exit_message(engine))
            signals.exit(signal)

    def has_saved_run(self, engine: Engine) -> bool:
        return self._newest is not None

    def restore(self, engine: Engine, data: object) -> bool:
        self._run = RunState(engine, self._objects, self._attributes, data)
        self._objects.note_settings(engine)
        self._attributes.note_settings(engine.state)
        self._saved_at: tuple[int, bool] | None = None
        was_in_memory, self._is_in_memory = self._is_in_memory, False
        if self._newest is None:
            return True
        self._signals.has_nothing_to_save = True
        resume = Resume(engine, self._run, self._newest if was_in_memory else None)
        resume.has_new_data = data is not self._earlier_data
        goes_on = resume.load(engine)
        self._newest = resume.newest
        self._resume = resume if goes_on else None
        self._is_in_memory = not goes_on and not resume.is_past_limit
        return goes_on

    def after_started(self, engine: Engine) -> None:
        resume, self._resume = self._resume, None
        engine.loop.fetcher.make_iterator = self._run.data_position.start
        if resume:
            resume.after_started(engine)
        self._run.handlers = plain_handlers(engine)
        self._attributes.note_start(engine.state)
        self._run.data_position.note_epoch_end()
        if resume:
            resume.repeat_removals(engine)
        self._signals.has_nothing_to_save = False

    def safe_point(self, engine: Engine, save: bool) -> bool:
        if self._writer.error is not None:
            self._writer.wait()
        position = (engine.state.iteration, engine.loop.state.in_epoch)
        if not engine.loop.state.in_epoch:
            self._run.data_position.note_epoch_end()
        is_ending = engine.loop.is_ending()
        if is_ending and not engine.should_interrupt and not _has_work_at_end(engine):
            # The last save follows at once. This one is written only if that never comes.
            self._unwritten = self._collect(engine, "running")
            return False
        if (save or is_ending) and self._saved_at != position:
            waits = "suspend" in engine.control.requests
            self._write(engine, self._collect(engine, "running"), waits)
            self._saved_at, self._is_saved = position, True
        return self._saved_at == position

    def finish(self, engine: Engine, stopped_early: bool) -> None:
        self._unwritten = None
        if engine.state.iteration or self._run.coordinator.size > 1:
            contents = self._collect(engine, "stopped" if stopped_early else "completed")
            self._write(engine, contents, waits=True)
            self._is_in_memory = self._is_saved = True

    def _signal(self, engine: Engine) -> int | None:
        """The signal that this process has had, or that another rank has passed on."""
        detail = engine.control.get("suspend")
        return self._signals.received or (detail if type(detail) is int else None)

    def _look_at_folder(self, engine: Engine) -> None:
        if (folder := _folder(engine)).is_file():
            raise NotADirectoryError(
                f"{folder} is a file, where Checkpoint keeps a folder. Move it."
            )
        newest = next((stored.path.name for stored in checkpoints.stored_in(folder)), None)
        newest = engine.ranks.coordinator.gather("the newest checkpoint", newest)[0]
        if engine.extensions.are_running and newest != self._newest:
            raise RuntimeError(
                f"another run has used {engine.out} while this one was interrupted. Build a new "
                "engine to go on from that run's checkpoint."
            )
        self._is_in_memory = self._is_in_memory and newest == self._newest
        self._newest = newest

    def _clean_up(self, engine: Engine) -> None:
        unwritten, self._unwritten, self._resume = self._unwritten, None, None
        try:
            if unwritten and not self._signals.is_urgent:
                self._write(engine, unwritten, waits=True)
            self._writer.close(abandon=self._signals.is_urgent)
        except StopRequest:  # The second Ctrl-C came while it waited.
            self._writer.close(abandon=True)
            raise
        finally:
            del self._watcher, self._earlier_data
            self._attributes.note_end(engine.state)
            if not engine.extensions.are_running:
                engine.loop.fetcher.make_iterator = None
                vars(self).pop("_run", None)

    def _collect(self, engine: Engine, status: Status) -> Contents:
        return self._run.collect(engine, status, self._watcher.spent())

    def _write(self, engine: Engine, contents: Contents, waits: bool) -> None:
        # A request brings the loop to a safe point, where the writer's error is raised.
        on_failure = None if waits else functools.partial(engine.control.request, "save")
        self._newest = self._writer.write(
            _folder(engine), contents, self._run.coordinator, on_failure
        )

    def _exit_message(self, engine: Engine) -> str:
        stored = checkpoints.stored_in(_folder(engine))
        if not stored:
            return "Stopped before the first checkpoint."
        path = f"{engine.out}/{checkpoints.FOLDER}/{stored[0].path.name}"
        if self._is_saved and stored[0].iteration == engine.state.iteration:
            return f"Saved iteration {stored[0].iteration} in {path}. Run again to continue."
        return f"Stopped without saving. Run again to continue from {path}."


@contextmanager
def _locked(engine: Engine) -> Iterator[None]:
    """Let one run at a time use the folder. Rank 0 holds the lock for all."""
    path, coordinator = engine.files.path(".lock"), engine.ranks.coordinator

    def take() -> None:
        if coordinator.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(path).acquire(blocking=False))
            except Timeout:
                raise RuntimeError(
                    f"another run is using {engine.out}. Wait for it, or choose another out=."
                ) from None

    def look() -> None:
        if not path.exists():
            raise ValueError(
                f"rank {coordinator.rank} has {engine.files.root} as out=, which is not rank 0's "
                "folder. Give all ranks the same one, on a file system that they share."
            )

    with ExitStack() as held:
        coordinator.run_on_all("the folder's lock", take)
        coordinator.run_on_all("the folder's lock", look)
        yield


def _folder(engine: Engine) -> Path:
    return engine.files.path(checkpoints.FOLDER)


def _has_work_at_end(engine: Engine) -> bool:
    """Whether work that may take long, fail or change the model comes before the last save."""
    if engine.ranks.coordinator.size > 1 or engine.loop.state.ends_epoch:
        return True  # Another rank may have some, or triggers may be waiting.
    entries = engine.dispatcher.entries(Events.TERMINATE | Events.COMPLETED)
    return any(e.owner is None or e.owner.modifies_objects or e.handler is e.owner for e in entries)
