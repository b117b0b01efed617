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

    With a step of your own, it never changes the model's mode. A model that was loaded in eval
    mode, as by `from_pretrained`, needs `model.train()`.

    >>> engine = Engine(lambda batch: {"double": 2 * batch})
    >>> engine.run([1, 2, 3], max_epochs=2).metrics
    {'double': 4.0}

    Args:
        process_function: The step: `step(engine, batch)`, or `step(batch)` if it has one required
            parameter. Its result becomes `state.output`, and the numbers in it are reported.
        out: The folder for the run's files, or a URL such as `s3://bucket/run`.
        alone: Run on this rank only. Otherwise all ranks of a process group run it together.
        config: The run's settings, which are recorded in `out`: a mapping, a dataclass, an
            `argparse.Namespace` or an OmegaConf node.

    Attributes:
        state (State): The run's counters, limits and latest values.
        last_event_name (Events): The event that is firing, or that fired last.
        should_terminate (bool): Whether `terminate` has been called. Setting it does the same.
        should_terminate_single_epoch (bool): The same for `terminate_epoch`.
        should_interrupt (bool): The same for `interrupt`.
        state_dict_user_keys (list[str]): Append the names of your own attributes of the state, to
            have them in `state_dict`.
        files (RunFolder): Writes files into `out` for an extension. `Extension` lists its methods.
        logger (logging.Logger): Gets a line for each run and epoch, at level INFO.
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
        """Run until `max_epochs` or `max_iters`, and return the state.

        A second call goes on with the run if that has not reached its limit, or if it is given a
        higher one. Otherwise the run is fresh: the counters start from 0, the data is measured
        again, and the monitors and the log are reset. To force a fresh run, set
        `state.max_epochs` (or `max_iters`) to None. After an error or Ctrl-C in mid-epoch, a run
        without a `Checkpoint` goes on with the next epoch, and warns of that.

        Before each epoch's handlers, it calls `set_epoch(epoch - 1)` on the data and on its
        sampler, batch sampler and dataset, if they have that method. An evaluation does not call
        it on what it shares with training.

        Args:
            data: Any iterable, with or without a length. It starts again whenever it ends. None
                gives batches of None, and needs `epoch_length`.
            max_epochs: The epoch after which to end. Without either limit, it is 1.
            max_iters: The iteration after which to end, in place of `max_epochs`. Inside an epoch,
                it ends the run as `terminate` does.
            epoch_length: The iterations in an epoch. By default, those of one pass over the data.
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
        """End the run after the event that is firing.

        `TERMINATE` fires, and then `COMPLETED` unless it is skipped. A run that goes on later
        begins a new epoch.
        """
        self.control.request("stop", "skip_completed" if skip_completed else True)

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after the event that is firing. The next epoch starts the data again.

        `TERMINATE_SINGLE_EPOCH` fires, and then `EPOCH_COMPLETED` unless it is skipped.
        """
        self.control.request("end_epoch", "skip_epoch_completed" if skip_epoch_completed else True)

    def interrupt(self) -> None:
        """Pause the run after the event that is firing.

        `INTERRUPT` fires, and `run` returns. The next `run` goes on from that very point.
        """
        self.control.request("pause")

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batch, and those after it, from other data. The epoch keeps its length."""
        check_data(data)
        self.state.dataloader = data
        self.loop.fetcher.reset(keeps_data=True)

    def add_event_handler(
        self, event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `handler(*args, **kwargs)` on an event or a trigger.

        The handler also gets the engine, if a required parameter is left for it:

        - `f()`, and `f(a, b)` with two arguments, do not get it.
        - `f(x)`, and `f(x, a)` with one argument, get it first. `f(a, engine)` gets it by name.
        - An optional parameter gets it only if it is named `engine`, `trainer` or `evaluator`, or
          is annotated `Engine`. So `scheduler.step` is called with nothing.
        - `f(data, scale=2)` with one argument fits both ways. It gets the engine first, with a
          warning. Pass `data=` by keyword.
        - `f(*args)` and mocks get it first. Builtins such as `print` get only your arguments.

        Adding or removing a handler while an event fires skips no handler, and runs none twice. A
        removed one still has its turn in that event.

        >>> from stoker import Events
        >>> engine = Engine(lambda batch: None)
        >>> with engine.add_event_handler(Events.STARTED, print, "only in this run"):
        ...     _ = engine.run([0])
        only in this run

        Args:
            event_name: An event, several joined with `|`, or a trigger such as `(5, "epoch")`.
            handler: Any callable. An `Extension` is attached whole, with this trigger.
            *args: The handler's arguments. Those from `live` are read at each call.
            **kwargs: Its keyword arguments.

        Raises:
            ValueError: If the arguments fit the handler neither with the engine nor without it.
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
        """`add_event_handler` as a decorator.

        >>> from stoker import Events
        >>> engine = Engine(lambda batch: None)
        >>> @engine.on(Events.EPOCH_COMPLETED(every=2) | Events.COMPLETED, "at")
        ... def tell(engine, word):
        ...     print(engine.last_event_name.name, word, engine.state.epoch)
        >>> _ = engine.run([0], max_epochs=3)
        EPOCH_COMPLETED at 2
        COMPLETED at 3
        """
        self.dispatcher.points(event_name)

        def attach(handler: Handler) -> Handler:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return attach

    def has_event_handler(self, handler: Callable[..., Any], event_name: Any = None) -> bool:
        """Whether the handler, or one equal to it, is attached to this event, or to any."""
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
                f"{describe(handler)} is not found among the handlers of {event_name}. "
                "engine.handlers() lists those that are attached."
            )

    def handlers(self) -> list[HandlerInfo]:
        """A named tuple for each attached handler: `handler`, `event`, `priority` and `has_run`."""
        entries = self.dispatcher.entries()
        ran = {entry.serial for entry in entries if entry.has_run}
        return [HandlerInfo(e.handler, e.event, e.priority, e.serial in ran) for e in entries]

    def register_events(
        self, *event_names: Any, event_to_attr: Mapping[Any, str] | None = None
    ) -> None:
        """Make events of your own known, so that handlers can be attached to them.

        Args:
            *event_names: Strings, or members of an `EventEnum`.
            event_to_attr: For each event, the attribute of the state that its filters count by.
                The attribute starts at 0, and your code raises it.
        """
        self.dispatcher.register(event_names, event_to_attr)
        self.dispatcher.add_counters(self.state)

    def has_registered_events(self, event: Any) -> bool:
        """Whether this is one of the loop's events, or one that `register_events` was given."""
        return event in self._allowed_events

    def fire_event(self, event_name: Any) -> None:
        """Run the handlers of a registered event now."""
        handlers = self.dispatcher.handlers_of(event_name)
        self.dispatcher.fire(self, handlers, *[None] * handlers.has_value)

    def defer(self, callback: Callable[[Any], object]) -> None:
        """Call `callback(engine)` once, later in the event that is firing.

        It runs after the handlers that have the callback's priority. Outside any event it runs at
        once.
        """
        self.dispatcher.defer(self, callback)

    def extend(self, *extensions: Extension, trigger: Trigger | None = None) -> None:
        """Attach extensions, all or none.

        Their priorities put them in order. So the order of the arguments matters only between
        extensions that change the same object.

        Args:
            *extensions: Instances of `Extension`.
            trigger: Replaces the trigger of each.
        """
        self.extensions.add(self, extensions, trigger)

    def listen(
        self, listener: Listener, keys: KeysLike = None, *, source: Source | None = None
    ) -> None:
        """Call `listener(key, value, weight)` for each reported value.

        Args:
            listener: A function such as a window's `add`. The value is a float, a media wrapper,
                or a float64 tensor that is still on its accelerator.
            keys: The names or glob patterns to listen to. By default, all.
            source: "step" for only what the step reports, or "handler" for only what handlers do.
        """
        self.loop.reports.routes.listen(listener, Keys(keys), source, self.dispatcher.attaching)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The state's `epoch_length`, `iteration`, limit and `state_dict_user_keys`.

        `Checkpoint` saves this, each extension's `state_dict` and more. To save them yourself,
        do so at an epoch's end after all readers, on `Events.EPOCH_COMPLETED(priority=0)`, and
        load them before `run`.
        """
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
        """Attributes of the state as a handler's arguments, which are read at each call.

        Python reads `engine.state.epoch` once, when you attach. A handler that is given that gets
        0 for ever, and Stoker warns. Pass `engine.live.epoch`.

        >>> engine = Engine(lambda batch: batch)
        >>> live = engine.live
        >>> _ = engine.add_event_handler((1, "epoch"), print, live.epoch, live.metrics["loss"])
        >>> _ = engine.run([1, 2], max_epochs=2)
        1 1.5
        2 1.5
        """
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
                "engine.state.epoch -= 1 before run(), or attach a Checkpoint from the start."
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
