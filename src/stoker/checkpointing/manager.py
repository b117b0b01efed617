"""`Checkpoint`'s hook into the run: locks its folder, resumes it, and decides when to save."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook

from stoker.checkpointing.discovery import check_handlers, plain_handlers
from stoker.checkpointing.inventory.findings import Finding
from stoker.checkpointing.inventory.run_inventory import RunInventory
from stoker.checkpointing.locking import locked
from stoker.checkpointing.objects import SavedObjects
from stoker.checkpointing.optimizer_watcher import OptimizerWatcher
from stoker.checkpointing.progress import Status
from stoker.checkpointing.resume import Resume
from stoker.checkpointing.run_state import RunState, Script
from stoker.checkpointing.settings import AllowChanges
from stoker.checkpointing.signals import Signals
from stoker.checkpointing.source import Source, own_source, parent_source
from stoker.checkpointing.writer import Contents, Writer
from stoker.engine import EndEvents, Engine, RunHook, StopRequest
from stoker.events import CountFilter, EventEnum, Events
from stoker.messages import say, warn
from stoker.reporting.reports import reporting_to
from stoker.rng import fork_rng
from stoker.storage import checkpoints, disk
from stoker.storage.choosing import Found
from stoker.storage.config import with_added, without_passwords
from stoker.storage.record import read_record, write_record


class CheckpointEvents(EventEnum):
    RESUMED = "resumed"
    SAVED = "saved"


class Options(NamedTuple):
    """`Checkpoint`'s arguments, once they are checked."""

    keep: int | None
    background: bool
    start_from: str | Path | None  # A string is a URL.
    allow_changes: AllowChanges
    ignore: Sequence[str]


class CheckpointManager(RunHook):
    """With several ranks, each has one, and the loop calls them all at the same points."""

    def __init__(self, objects: Mapping[str, Any], options: Options) -> None:
        # Handlers of its own events run as often as the run is killed, so they cannot be exact.
        inventory = RunInventory(objects, options.ignore, CheckpointEvents)
        self.script, self.options = Script(SavedObjects(objects), inventory), options
        self.lost: list[Finding] = []
        """What the latest resume could not restore."""
        self._newest: str | None = None  # As this process last saw the folder.
        self._is_in_memory = False  # The objects are those of `_newest`, a finished run.
        self._resume: Resume | None = None
        self._unwritten: Contents | None = None
        self._permanent_at: int | None = None  # The iteration whose checkpoint is to stay.

    def attach(self, engine: Engine) -> None:
        engine.files.claim(checkpoints.FOLDER, engine.dispatcher.attaching)
        mirror, shown = engine.files.mirror, f"{engine.files.location}/{checkpoints.FOLDER}"
        folder = engine.files.path(checkpoints.FOLDER)
        self._store = mirror.checkpoints() if mirror else checkpoints.Checkpoints(folder, shown)
        self._previous: Found | None = None  # What this process has last saved or loaded.
        engine.register_events(*CheckpointEvents)
        engine.dispatcher.handlers_of(CheckpointEvents.SAVED).has_value = True

    def keep_next(self, engine: Engine) -> None:
        """Ask for a save that no run will prune."""
        self._permanent_at = engine.state.iteration
        engine.control.request("save")

    @contextmanager
    def enclose(self, engine: Engine) -> Iterator[None]:
        signals = self._signals = Signals(functools.partial(engine.control.request, "suspend"))
        self._is_saved = False
        self._found: str | None = None  # The newest checkpoint when this call began.
        self._store.abandoned.clear()
        mirror = engine.files.mirror
        self._writer = Writer(self._store, self.options.keep, mirror.push if mirror else None)
        self._writer.previous = self._previous
        try:
            with locked(engine) as self._read_only, ExitStack() as self._stack:
                self._look_at_folder(engine)
                self._earlier_data: object = engine.state.dataloader
                self._stack.enter_context(signals.caught())
                self._watcher = OptimizerWatcher(engine, self.script.objects)
                hook = register_optimizer_step_post_hook(self._watcher.after_step)
                self._stack.callback(hook.remove)
                self._stack.callback(self._clean_up, engine)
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
        return self._newest is not None or self.options.start_from is not None

    def restore(self, engine: Engine, data: object) -> bool:
        check_handlers(engine)
        walks = self.script.begin(engine)
        self._run = RunState(engine, self.script, data, self._until_save)
        self._saved_at: tuple[int, bool] | None = None
        self._permanent_at = None
        was_in_memory, self._is_in_memory = self._is_in_memory, False
        if not self.has_saved_run(engine):
            self._writer.previous = None
            return self._check_writable()
        self._signals.has_nothing_to_save = True
        source = self._source(engine)
        in_memory = self._newest if was_in_memory else None
        resume = Resume(self._run, source, self.options.allow_changes, in_memory)
        resume.has_new_data = data is not self._earlier_data
        goes_on = resume.load(engine, walks)
        self._newest = self._found = None if source.parent else source.newest.name
        self._writer.previous = None if source.parent else resume.found
        self._resume = resume if goes_on else None
        self._is_in_memory = not goes_on and not resume.is_past_limit
        if not goes_on:
            self.script.end_stage()
            _record_finished_run(engine, source)
        return goes_on and self._check_writable()

    def after_started(self, engine: Engine) -> None:
        resume, self._resume = self._resume, None
        engine.loop.fetcher.make_iterator = self._run.data_position.start
        self._run.handlers = plain_handlers(engine)
        if resume:
            resume.after_started(engine)
        walks = self.script.note_started(engine)
        if resume:
            self.lost = resume.check(walks)
        self._signals.has_nothing_to_save, self._run.has_begun = False, True

    def after_resume(self, engine: Engine) -> None:
        _fire(engine, CheckpointEvents.RESUMED)

    def safe_point(self, engine: Engine, save: bool) -> bool:
        if self._writer.error is not None:
            self._writer.wait()
        if self._run.coordinator.size == 1:  # Each rank's thread ends at another iteration.
            self._announce_saves(engine)
        position = (engine.state.iteration, engine.loop.state.in_epoch)
        is_ending = engine.loop.is_ending()
        if is_ending and not engine.should_interrupt and not _has_work_at_end(engine):
            # The last save follows at once. This one is written only if that never comes.
            self._unwritten = self._collect(engine, "running")
            return False
        if (save or is_ending) and self._saved_at != position:
            self._save(engine, "running", waits="suspend" in engine.control.requests)
            self._saved_at, self._is_saved = position, True
        return self._saved_at == position

    def finish(self, engine: Engine, stopped_early: bool) -> None:
        self._unwritten = None
        if engine.state.iteration or self._run.coordinator.size > 1:
            self._save(engine, "stopped" if stopped_early else "completed", waits=True)
            self._is_in_memory = self._is_saved = True
        self.script.end_stage()

    def wait(self, engine: Engine) -> None:
        """Until a save in the background is whole."""
        self._writer.wait()
        self._announce_saves(engine)

    def _check_writable(self) -> bool:
        if self._read_only is not None:
            raise self._read_only
        return True

    def _source(self, engine: Engine) -> Source:
        start_from = self.options.start_from
        if self._newest is None:
            assert start_from is not None
            return parent_source(engine, start_from, self._stack)
        source = own_source(engine, self._store, self.script.objects)
        parent = (source.record or {}).get("parent") or {}
        if start_from is not None and parent.get("path") != without_passwords(str(start_from)):
            began = f"branched from {parent['path']}" if parent else "is no branch"
            warn(
                f"start_from= is not used: {engine.files.location} has checkpoints of its own, "
                f"from a run that {began}. For a new branch, choose another out=."
            )
        return source

    def _until_save(self, engine: Engine) -> float:
        """The batches before the last one that a trigger's next save follows, if it can be told."""
        entries = engine.dispatcher.entries(Events.ITERATION_COMPLETED)
        filters = [e.filter for e in entries if e.owner and e.owner.run_hook is self]
        done = engine.state.iteration
        due = [f.next_due(done) if isinstance(f, CountFilter) else done + 1 for f in filters]
        length = engine.state.epoch_length or math.inf
        left = (length - engine.loop.state.epoch_iteration) or length
        size, taken = engine.loop.fetcher.group_size or 1, engine.loop.fetcher.taken
        return (min([*due, done + left]) - done) * size - taken % size - 1

    def _announce_saves(self, engine: Engine) -> None:
        while self._writer.committed:
            _fire(engine, CheckpointEvents.SAVED, self._writer.committed.pop(0))

    def _signal(self, engine: Engine) -> int | None:
        """The signal that this process has had, or that another rank has passed on."""
        detail = engine.control.get("suspend")
        return self._signals.received or (detail if type(detail) is int else None)

    def _look_at_folder(self, engine: Engine) -> None:
        def look() -> str | None:
            if disk.is_file(self._store.folder):
                raise NotADirectoryError(
                    f"{self._store.shown} is a file, where Checkpoint keeps a folder. Move it."
                )
            stored = [] if engine.ranks.coordinator.rank else self._store.stored()
            return stored[0].name if stored else None

        newest = engine.ranks.coordinator.run_on_all("the newest checkpoint", look)[0]
        if engine.extensions.are_running and newest != self._newest:
            raise RuntimeError(
                f"another run has used {engine.files.location} while this one was interrupted. "
                "Build a new engine to go on from that run's checkpoint."
            )
        self._is_in_memory = self._is_in_memory and newest == self._newest
        self._newest = self._found = newest

    def _clean_up(self, engine: Engine) -> None:
        unwritten, self._unwritten, self._resume = self._unwritten, None, None
        try:
            if unwritten and not self._signals.is_urgent:
                self._write(engine, unwritten, waits=True)
            self._writer.close(abandon=self._signals.is_urgent)
            self._announce_saves(engine)
        except StopRequest:  # The second Ctrl-C came while it waited.
            self._writer.close(abandon=True)
            raise
        finally:
            self._previous = self._writer.previous
            del self._watcher, self._earlier_data
            if not engine.extensions.are_running:
                engine.loop.fetcher.make_iterator = None
                has_run = "_run" in vars(self) and self._run.has_begun
                vars(self).pop("_run", None)
                if has_run and not self._signals.is_urgent:
                    with suppress(Exception):  # It must not hide the error that ended the run.
                        self.script.note_end(engine)

    def _collect(self, engine: Engine, status: Status) -> Contents:
        is_permanent = self.options.keep is None or self._permanent_at == engine.state.iteration
        return self._run.collect(engine, status, is_permanent, self._watcher)

    def _save(self, engine: Engine, status: Status, waits: bool) -> None:
        self.wait(engine)  # So that SAVED has fired before its checkpoint can be pruned.
        waits = waits or not self.options.background
        with engine.dispatcher.around("Checkpoint"):
            self._write(engine, self._collect(engine, status), waits)
        if waits:
            self._announce_saves(engine)

    def _write(self, engine: Engine, contents: Contents, waits: bool) -> None:
        control, writer, coordinator = engine.control, self._writer, self._run.coordinator

        def on_end() -> None:
            """A request brings the loop to a safe point, where the writer's error is raised."""
            if writer.error is not None or coordinator.size == 1:
                control.request("save" if writer.error is not None else "safe_point")

        self.script.unsaved_edits = []
        self._newest = writer.write(contents, coordinator, None if waits else on_end)

    def _exit_message(self, engine: Engine) -> str:
        stored = checkpoints.stored_as(self._writer.last_whole or self._found or "")
        if stored is None:
            return "Stopped before the first checkpoint."
        path = f"{self._store.shown}/{stored.name}"
        if self._is_saved and stored.iteration == engine.state.iteration:
            return f"Saved iteration {stored.iteration} in {path}. Run again to continue."
        return f"Stopped without saving. Run again to continue from {path}."


def _fire(engine: Engine, event: CheckpointEvents, *value: object) -> None:
    """Its handlers leave no trace in the RNG state or the log, which a kill would then change."""
    if engine.dispatcher.handlers_of(event).entries:
        with fork_rng(), reporting_to(None):
            engine.dispatcher.fire_aside(engine, event, *value)


def _record_finished_run(engine: Engine, source: Source) -> None:
    """Nothing is trained, so only keys that the config has gained are new, or a lost record."""
    record, status = engine.run_record, source.newest.manifest["status"]
    if source.parent is not None:  # An earlier stage of a script that branches in a later one.
        return
    if source.record and source.record["config"] is not None:
        record.config = with_added(source.record["config"], record.config or {})
    if status == "running" or not engine.files.is_writer or not (source.record or record.config):
        return
    record.status = "stopped" if status == "stopped" else "finished"
    found = read_record(engine.files.root) or {}
    if any(found.get(key) != getattr(record, key) for key in ("id", "config", "status")):
        write_record(engine.files, record)


def _has_work_at_end(engine: Engine) -> bool:
    """Whether work that may take long, fail or change the model comes before the last save."""
    if engine.ranks.coordinator.size > 1 or engine.loop.state.ends_epoch:
        return True  # Another rank may have some, or triggers may be waiting.
    if engine.dispatcher.entries(EndEvents.COMPLETING):
        return True
    entries = engine.dispatcher.entries(Events.TERMINATE | Events.COMPLETED)
    return any(e.owner is None or e.owner.modifies_objects or e.handler is e.owner for e in entries)
