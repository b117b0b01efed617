"""Keeps an engine's run: holds its folder, resumes it, and saves it when the loop is at rest."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stoker.checkpointing import store
from stoker.checkpointing.attributes import StateAttributes
from stoker.checkpointing.contents import Run, Vet, group_of, is_ending
from stoker.checkpointing.lock import locked
from stoker.checkpointing.objects import Objects
from stoker.checkpointing.position import Status
from stoker.checkpointing.resume import Resume
from stoker.checkpointing.roster import is_built_in, plain_handlers
from stoker.checkpointing.signals import Signals
from stoker.checkpointing.steps import Steps
from stoker.checkpointing.writer import Writer
from stoker.distributed.group import Group, Solo
from stoker.engine.engine import Engine
from stoker.engine.keeper import Departure
from stoker.events import Events
from stoker.messages import say
from stoker.storage import checkpoints


class Keeper:
    """With several ranks, each has one, and the loop sees to it that they are asked alike."""

    def __init__(
        self, objects: Mapping[str, Any], keep: int | None, background: bool, vet: Vet
    ) -> None:
        self.is_asked = self.resumes = False
        self._objects, self._vet = Objects(objects), vet
        self._writer = Writer(keep, background)
        self._signals = Signals()
        self._attributes = StateAttributes()
        self._newest: str | None = None  # As this process last saw the folder.
        self._is_in_memory = False  # The objects are those of `_newest`, a finished run.
        self._resume: Resume | None = None
        self._unwritten: store.Contents | None = None

    @property
    def signal(self) -> int | None:
        return self._signals.received

    def agree_to_leave(self, signal: int) -> None:
        self._signals.received = self._signals.received or signal
        self._leaves = True

    def ask(self, engine: Engine) -> None:
        self.is_asked = engine._wants_rest = True

    @contextmanager
    def hold(self, engine: Engine) -> Iterator[None]:
        signals = self._signals = Signals()
        self._leaves, self._is_saved = False, False
        self._earlier_data: object = engine.state.dataloader
        group = group_of(engine)

        def on_signal() -> None:
            if engine._team is None:  # Otherwise the next vote takes it up.
                self._leaves = engine._wants_rest = True

        try:
            with locked(engine, group), ExitStack() as stack:
                self._look_at_folder(engine, group)
                stack.enter_context(signals.caught(on_signal))
                self._steps = stack.enter_context(Steps(engine, self._objects, self.resumes))
                stack.callback(self._let_go, engine)
                yield
        except Departure:
            if not self.signal:  # It belongs to a run that encloses this one.
                raise
        except Exception as error:
            if not self.signal:
                raise
            say(f"The run could not be saved after the signal: {type(error).__name__}: {error}")
        if self.signal:
            if engine.files.is_writer:
                say(self._farewell(engine))
            signals.leave()

    def restore(self, engine: Engine, data: object) -> bool:
        self._run = Run(engine, self._objects, self._attributes, data)
        self._objects.note_settings(engine)
        self._attributes.note_settings(engine.state)
        self._saved_at: tuple[int, bool] | None = None
        self.is_asked, engine._wants_rest = False, self._leaves
        was_in_memory, self._is_in_memory = self._is_in_memory, False
        if not self.resumes:
            return True
        self._signals.has_nothing_to_save = True
        resume = Resume(engine, self._run, self._newest if was_in_memory else None)
        resume.has_new_data = data is not self._earlier_data
        goes_on = resume.load(engine)
        self._newest = resume.newest
        self._resume = resume if goes_on else None
        self._is_in_memory = not goes_on and not resume.is_past_limit
        return goes_on

    @contextmanager
    def start(self, engine: Engine) -> Iterator[None]:
        resume, self._resume = self._resume, None
        engine._feed.start = self._run.journal.start
        with resume.starting(engine) if resume else nullcontext():
            yield
        self._run.handlers = plain_handlers(engine)
        self._attributes.note_start(engine.state)
        self._run.journal.note_rest()
        if resume:
            resume.repeat_removals(engine)
        self._signals.has_nothing_to_save = False

    def at_rest(self, engine: Engine) -> None:
        if self._writer.error is not None:
            self._writer.wait()
        state, is_inside = engine.state, engine._in_epoch
        if not is_inside:
            self._run.journal.note_rest()
        is_over = is_ending(engine)
        leaves = self._leaves  # Read once, since a signal may come at any line.
        if not (self.is_asked or leaves or is_over) or _must_wait(engine):
            return
        self.is_asked, engine._wants_rest = False, False
        if is_over and not engine.should_interrupt and not _has_own_ending(engine):
            # The last save follows at once. This one is written only if that never comes.
            self._unwritten = self._collect(engine, "running")
            return
        if self._saved_at != (state.iteration, is_inside):
            self._saved_at = (state.iteration, is_inside)
            self._write(engine, self._collect(engine, "running"), waits=leaves)
        if self._leaves:  # If it came during the save, that save will do.
            self._is_saved = True
            raise Departure

    def finish(self, engine: Engine, was_stopped: bool) -> None:
        self._unwritten = None
        if engine.state.iteration or engine._team:
            contents = self._collect(engine, "stopped" if was_stopped else "completed")
            self._write(engine, contents, waits=True)
            self._is_in_memory = self._is_saved = True

    def _look_at_folder(self, engine: Engine, group: Group | Solo) -> None:
        folder = _folder(engine)
        if folder.is_file():
            raise NotADirectoryError(
                f"{folder} is a file, where Checkpoint keeps a folder. Move it."
            )
        newest = next((stored.path.name for stored in checkpoints.stored_in(folder)), None)
        newest = group.gather("the newest checkpoint", newest)[0]
        is_paused = engine._running is not None
        if is_paused and newest != self._newest:
            raise RuntimeError(
                f"another run has used {engine.out} while this one was interrupted. Build a new "
                "engine to go on from that run's checkpoint."
            )
        self.resumes = newest is not None and not is_paused
        self._is_in_memory = self._is_in_memory and newest == self._newest
        self._newest = newest

    def _let_go(self, engine: Engine) -> None:
        unwritten, self._unwritten, self._resume = self._unwritten, None, None
        try:
            if unwritten and not self._signals.is_urgent:
                self._write(engine, unwritten, waits=True)
            self._writer.close(abandon=self._signals.is_urgent)
        except Departure:  # The second Ctrl-C came while it waited.
            self._writer.close(abandon=True)
            raise
        finally:
            del self._steps, self._earlier_data
            self._attributes.note_end(engine.state)
            if engine._running is None:
                engine._feed.start = None
                vars(self).pop("_run", None)

    def _collect(self, engine: Engine, status: Status) -> store.Contents:
        return self._run.collect(engine, status, self._steps.spent(), self._vet)

    def _write(self, engine: Engine, contents: store.Contents, waits: bool) -> None:
        def on_failure() -> None:
            engine._wants_rest = True

        self._newest = self._writer.write(
            _folder(engine), contents, self._run.group, None if waits else on_failure
        )

    def _farewell(self, engine: Engine) -> str:
        stored = checkpoints.stored_in(_folder(engine))
        if not stored:
            return "Stopped before the first checkpoint."
        path = f"{engine.out}/{checkpoints.FOLDER}/{stored[0].path.name}"
        if self._is_saved and stored[0].iteration == engine.state.iteration:
            return f"Saved iteration {stored[0].iteration} in {path}. Run again to continue."
        return f"Stopped without saving. Run again to continue from {path}."


def _folder(engine: Engine) -> Path:
    return engine.files.path(checkpoints.FOLDER)


def _must_wait(engine: Engine) -> bool:
    """The handlers of an epoch's end belong to its last iteration, and may want its batch."""
    ends_epoch = engine._ends_epoch or engine.should_terminate_single_epoch
    return bool(ends_epoch) and not (engine.should_terminate or engine.should_interrupt)


def _has_own_ending(engine: Engine) -> bool:
    """Whether work that may take long, fail or change the model comes before the last save."""
    if engine._team or engine._ends_epoch:  # Another rank may have some, or triggers be waiting.
        return True
    channels = (engine._channels[event] for event in (Events.TERMINATE, Events.COMPLETED))
    entries = (entry for channel in channels for entry in channel.entries)
    return any(not is_built_in(entry.owner) or entry.handler is entry.owner for entry in entries)
