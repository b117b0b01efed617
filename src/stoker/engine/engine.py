"""`Engine`: the public interface to the loop, its handlers and its control."""

import inspect
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from stoker.engine.control import Reason, StopRequest
from stoker.engine.extension import Extension
from stoker.engine.extension_list import ExtensionList, check_extension
from stoker.engine.fetcher import check_data, is_inside_run, reading
from stoker.engine.handlers import HandlerInfo, RemovableEventHandle
from stoker.engine.hook import RunHook
from stoker.engine.limits import Limits, load_position, plan_run, save_position
from stoker.engine.live_arguments import LiveState
from stoker.engine.loop import Loop, Pausable
from stoker.engine.mirroring import accept, mirroring
from stoker.engine.ranks import Ranks
from stoker.engine.short_run import shorten
from stoker.engine.state import State, Unstarted
from stoker.engine.triggers import Trigger
from stoker.messages import describe, warn
from stoker.reporting.keys import Keys, KeysLike
from stoker.reporting.reports import reporting_to
from stoker.reporting.routes import Listener, Source
from stoker.storage import checkpoints, disk
from stoker.storage.config import plain_config
from stoker.storage.folder import Name, RunFolder
from stoker.storage.record import RunRecord, Start, read_record, recording
from stoker.verification import current_plan

Handler = TypeVar("Handler", bound=Callable[..., Any])


def _request_flag(reason: Reason) -> Any:
    """Shows one of the control's requests as an attribute of the engine, as Ignite has them."""
    return property(
        lambda engine: engine.control.get(reason),
        lambda engine, value: engine.control.request(reason, value),
    )


class Engine:
    """Calls a step on each batch, fires events, and averages what is reported.

    The step takes `(engine, batch)`, or only the batch. `out` is the folder for the run's files,
    or a URL such as `s3://bucket/run`. `config` holds the run's settings, which are recorded there.
    In a process group, all ranks run it together, unless it is to run `alone`.

    >>> engine = Engine(lambda batch: {"double": 2 * batch})
    >>> engine.run([1, 2, 3], max_epochs=2).metrics
    {'double': 4.0}
    """

    should_terminate = _request_flag("stop")
    should_terminate_single_epoch = _request_flag("end_epoch")
    should_interrupt = _request_flag("pause")

    def __init__(
        self,
        process_function: Callable[..., Any],
        *,
        out: Name | None = None,
        alone: bool = False,
        config: Any = None,
    ) -> None:
        self.state = State(iteration=Unstarted.of("iteration"), epoch=Unstarted.of("epoch"))
        self.last_event_name: Any = None
        self.logger = logging.getLogger(f"stoker.{type(self).__name__}")
        self.files, self._plan = RunFolder(out), current_plan()
        if self._plan is not None and self.out is not None:
            folder = Path(self.files.location) if self.files.mirror else self.files.root
            self.files = RunFolder(self._plan.redirect(folder))
        self.state_dict_user_keys: list[str] = []
        """Append the names of your own attributes of the state, to have them saved."""

        self._config = plain_config(config)
        self.run_record = RunRecord(config=self._config)
        self.loop = Loop(process_function, self.state)
        self.dispatcher, self.control = self.loop.dispatcher, self.loop.control
        self.extensions = ExtensionList(self.dispatcher, self.loop.reports.routes, self.files)
        self.ranks = Ranks(self.loop, self.extensions, alone)
        self._generator: Pausable | None = None  # The loop's. It outlives a pause.

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        """Run until `max_epochs` (1 by default) or `max_iters`, and return the state.

        A run that has not reached its limit goes on, and so does one that is given a higher
        limit. Otherwise the counters start from 0. An epoch is one pass over the data, unless
        `epoch_length` says how many iterations it has.
        """
        if self._generator and inspect.getgeneratorstate(self._generator) == inspect.GEN_RUNNING:
            raise RuntimeError(
                "run() was called on an engine from inside its own run. To evaluate, run a second "
                "engine, or use stoker.extensions.Evaluate."
            )
        check_data(data)
        limits, is_paused = (max_epochs, max_iters, epoch_length), self._generator is not None
        if self._plan is not None and self.loop.may_be_shortened:
            limits = shorten(self, self._plan, data, limits)
        if not is_paused:
            self.loop.hook = getattr(self.extensions.saver, "run_hook", RunHook())
        with self.ranks.joined():
            self.files.is_writer = self.ranks.is_writer
            try:
                with (
                    mirroring(self.files.mirror, self.ranks, is_paused),
                    self.loop.hook.enclose(self),
                ):
                    if run := self._prepare_run(data, limits):
                        record = recording(self.files, self.run_record)
                        with (
                            record if self._keeps_record() else nullcontext(),
                            reporting_to(self.loop.reports),
                            reading(self.state.dataloader),
                        ):
                            next(run, None)
            except StopRequest:
                if not self.control.get("suspend"):  # It belongs to a run that encloses this one.
                    raise
            finally:
                self.control.clear("suspend")
        return self.state

    def terminate(self, skip_completed: bool = False) -> None:
        """End the run after the event that is firing. TERMINATE fires, and then COMPLETED."""
        self.control.request("stop", "skip_completed" if skip_completed else True)

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after the event that is firing. The next one starts the data again."""
        self.control.request("end_epoch", "skip_epoch_completed" if skip_epoch_completed else True)

    def interrupt(self) -> None:
        """Make `run` return after the event that is firing. The next `run` goes on from there."""
        self.control.request("pause")

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batch, and those after it, from other data. The epoch keeps its length."""
        check_data(data)
        self.state.dataloader = data
        self.loop.fetcher.reset(keeps_data=True)

    def add_event_handler(
        self, event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `handler(*args, **kwargs)` on an event or trigger.

        The engine is passed too if a required parameter is left for it. An extension is attached
        whole, with this event as its trigger.
        """
        if isinstance(handler, type) and issubclass(handler, Extension):
            check_extension(handler)
        if not isinstance(handler, Extension) or handler is self.dispatcher.attaching:
            serials = self.dispatcher.add(event_name, handler, args, kwargs)
            return RemovableEventHandle(
                self, event_name, lambda it: it.dispatcher.remove(lambda e: e.serial in serials)
            )
        if args or kwargs:
            raise TypeError(
                f"{type(handler).__name__} is an extension, and takes its arguments in its "
                "constructor, not after it."
            )
        self.dispatcher.points(event_name)
        self.extend(handler, trigger=event_name)
        return RemovableEventHandle(self, event_name, lambda it: it.extensions.remove(handler))

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[Handler], Handler]:
        """`add_event_handler` as a decorator."""
        self.dispatcher.points(event_name)

        def attach(handler: Handler) -> Handler:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return attach

    def has_event_handler(self, handler: Callable[..., Any], event_name: Any = None) -> bool:
        is_extension = event_name is None and handler in self.extensions
        return is_extension or bool(self._serials(handler, event_name))

    def remove_event_handler(self, handler: Callable[..., Any], event_name: Any) -> None:
        """Remove a handler, or one equal to it, from the event. An extension is detached whole."""
        if isinstance(handler, Extension) and handler in self.extensions:
            self.extensions.remove(handler)
        elif serials := self._serials(handler, event_name):
            self.dispatcher.remove(lambda entry: entry.serial in serials)
        else:
            raise ValueError(
                f"{describe(handler)} is not found among the handlers of {event_name}."
            )

    def handlers(self) -> list[HandlerInfo]:
        """Each attached handler, with its event, its priority and whether it has run yet."""
        entries = self.dispatcher.entries()
        ran = {entry.serial for entry in entries if entry.has_run}
        return [HandlerInfo(e.handler, e.event, e.priority, e.serial in ran) for e in entries]

    def register_events(
        self, *event_names: Any, event_to_attr: Mapping[Any, str] | None = None
    ) -> None:
        """Make events of your own known: strings, or members of an `EventEnum`.

        `event_to_attr` names the attribute of the state that an event's filters count by.
        """
        self.dispatcher.register(event_names, event_to_attr)
        self.dispatcher.add_counters(self.state)

    def has_registered_events(self, event: Any) -> bool:
        return event in self._allowed_events

    def fire_event(self, event_name: Any) -> None:
        """Run the handlers of a registered event now."""
        handlers = self.dispatcher.handlers_of(event_name)
        self.dispatcher.fire(self, handlers, *[None] * handlers.has_value)

    def defer(self, callback: Callable[[Any], object]) -> None:
        """Call `callback(engine)` once, later in the event that is firing, at its priority.

        It runs after the handlers of the same priority. Outside any event it runs at once.
        """
        self.dispatcher.defer(self, callback)

    def extend(self, *extensions: Extension, trigger: Trigger | None = None) -> None:
        """Attach extensions, all or none. A `trigger` replaces their own."""
        self.extensions.add(self, extensions, trigger)

    def listen(
        self, listener: Listener, keys: KeysLike = None, *, source: Source | None = None
    ) -> None:
        """Call `listener(key, value, weight)` for each reported value, such as `Window.add`.

        A value is a float, a media wrapper, or a float64 tensor that is still on its accelerator.
        `source` narrows it to what the "step" reports, or to what any "handler" does.
        """
        self.loop.reports.routes.listen(listener, Keys(keys), source, self.dispatcher.attaching)

    def state_dict(self) -> OrderedDict[str, Any]:
        """`epoch_length`, `iteration`, the run's limit and the user's keys."""
        return save_position(self.state, self.state_dict_user_keys)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set where the next run starts. `epoch` may stand in place of `iteration`."""
        load_position(self.state, state_dict, self.state_dict_user_keys)

    @property
    def out(self) -> Path | None:
        """The run's folder, which is created when a run starts. For a URL, a temporary one."""
        return self.files.out

    @property
    def live(self) -> LiveState:
        """`engine.live.epoch`, as a handler's argument, is the state's `epoch` at each call."""
        return LiveState(self)

    @property
    def reported_keys(self) -> list[str]:
        """Every key that has been reported in this run."""
        return list(self.loop.reports.routes.seen)

    @property
    def _allowed_events(self) -> list[Any]:
        """Read by Ignite's progress bar."""
        return list(self.dispatcher.events)

    def _serials(self, handler: object, trigger: Any) -> set[int]:
        return {e.serial for e in self.dispatcher.entries(trigger) if e.handler == handler}

    def _prepare_run(self, data: Iterable[Any] | None, limits: Limits) -> Pausable | None:
        """The paused run, or a new one. None if a saved run turns out to have finished."""
        state, loop, is_paused = self.state, self.loop, self._generator is not None
        resumes = not is_paused and loop.hook.has_saved_run(self)
        if resumes and limits[:2] != (None, None):
            state.max_epochs = state.max_iters = None  # The counters come from the save.
        if not (is_paused or resumes or self.should_terminate) and loop.state.is_broken_off():
            warn(
                f"the last run broke off in epoch {state.epoch}, at iteration {state.iteration}, "
                "and this one does not finish that epoch. To have it do so, write "
                "engine.state.epoch -= 1 before run(). A run that a Checkpoint has saved does."
            )
        is_shared = self.ranks.coordinator.size > 1  # Other ranks may have all the data.
        length = loop.fetcher.iterations_in(data)
        restarts = plan_run(
            state, data, limits, pass_length=length, paused=is_paused, may_be_empty=is_shared
        )
        loop.state.counters = state  # The user may have replaced it.
        loop.reports.follow(state)
        self.dispatcher.add_counters(state)
        if restarts and self._generator is not None:
            self._generator.close()
        if not loop.fetcher.keeps_data:
            state.dataloader = data
        start: Start = "resumed" if resumes else "continued" if state.iteration else "fresh"
        if self._generator is None and not self._start(data, start):
            return None
        verb = "goes on" if state.iteration else "starts"
        self.logger.info("Run %s at iteration %d.", verb, state.iteration)
        return self._generator

    def _start(self, data: Iterable[Any] | None, start: Start) -> bool:
        """Begin the run's record, and restore a saved run. False if that has nothing left to do."""
        state, files = self.state, self.files
        earlier, self.run_record = self.run_record, RunRecord(start, self._config)
        found = files.earlier_record = read_record(files.root) if self._keeps_record() else None
        if start == "continued":
            saved = found if found and not earlier.starts else earlier.state_dict()
            self.run_record.load_state_dict(saved)
        files.start(start == "fresh")
        self.loop.reset(start == "fresh")
        goes_on = self.loop.hook.restore(self, data)
        has_finished = self.run_record.status != "running"
        if files.mirror is not None:
            is_own = files.is_claimed() or self._keeps_record()
            accept(files.mirror, self.ranks, is_own, goes_on, has_finished)
        if not goes_on:
            if has_finished:
                self.extensions.call_each(lambda it: it.after_loading_finished_run(self))
            return False
        if (files.earlier_record or {}).get("id") == self.run_record.id:
            files.earlier_record = None
        if self._keeps_record():
            limit = state.max_epochs if state.max_iters is None else state.max_iters
            self.run_record.add_start(state.iteration, limit, files)
        self._generator = self._run_and_close()
        return True

    def _keeps_record(self) -> bool:
        """An evaluator that shares the folder of a training run leaves that run's record alone."""
        if self.out is None or not self.files.is_writer or is_inside_run():
            return False
        is_own_folder = self.files.is_claimed() or self._config is not None
        return is_own_folder or not disk.exists(self.files.path(checkpoints.FOLDER))

    def _run_and_close(self) -> Pausable:
        self.extensions.are_running = True
        try:
            yield from self.loop.run(self)
        except (GeneratorExit, StopRequest):  # A paused run was given up, or this one suspended.
            raise
        except BaseException as error:
            self.ranks.leave()  # The run ends here, whatever a handler makes of the error.
            self.run_record.status = "failed" if isinstance(error, Exception) else "suspended"
            if not self.loop.handle_exception(self, error):
                raise
        finally:
            self._generator, self.extensions.are_running = None, False
            self.loop.fetcher.reset(keeps_data=False)
            self.extensions.call_each(lambda extension: extension.close())
