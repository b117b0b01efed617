"""The loop. It is a generator, so that `interrupt` can leave it at any event and come back."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stoker.distributed.ignite import gathering_any_lengths
from stoker.distributed.uneven import Batches
from stoker.engine.binding import step_takes_engine
from stoker.engine.control import RunControl, StopRequest
from stoker.engine.dispatcher import Dispatcher
from stoker.engine.fetcher import END, DataFetcher, set_epoch
from stoker.engine.handlers import HandlerList
from stoker.engine.hook import RunHook
from stoker.engine.long_epochs import long_epoch_check, warn_of_long_epoch
from stoker.engine.loop_state import LoopState
from stoker.engine.state import State
from stoker.events import EventEnum, Events
from stoker.messages import warn
from stoker.reporting.batches import default_weight
from stoker.reporting.reports import Reports, reporting_to

if TYPE_CHECKING:
    from stoker.engine.engine import Engine

Pausable = Generator[None, None, None]


class EndEvents(EventEnum):
    """What comes between a run's last iteration and COMPLETED. Register one to listen to it."""

    ENDING = "ending"
    """Before the checkpoint that a longer run starts from, which takes back what is done here."""
    COMPLETING = "completing"
    """After that checkpoint, and before COMPLETED, also if that is skipped."""


class Loop:
    """`engine.loop`. It is given the engine at each call, so that the two form no cycle."""

    def __init__(self, step: Callable[..., Any], counters: State) -> None:
        self.step, self.step_takes_engine = step, step_takes_engine(step)
        self.inner_step: Callable[..., Any] | None = None
        """The user's function inside a ready-made step."""
        self.may_be_shortened = True  # By `stoker verify`.
        self.state, self.reports = LoopState(counters), Reports(counters)
        self.fetcher, self.hook = DataFetcher(), RunHook()
        self.dispatcher = Dispatcher(self.reports)
        self.control = RunControl(self.state, self.dispatcher.wake)
        self._events = self.dispatcher.events
        self._iteration_completed = self._events[Events.ITERATION_COMPLETED]
        self._epoch_started_at, self._finishes_epoch = 0.0, True
        self._epoch_check_at = 0  # The iteration at which to warn if no epoch has ended.
        self._has_fired_ending = False

    def _run_epochs(self, engine: "Engine") -> Pausable:
        """The loop itself. Each `yield from` is a place where a request may stop or pause it."""
        here, reports, fetcher = self.state, self.reports, self.fetcher
        takes_engine, reported_keys = self.step_takes_engine, reports.routes.seen
        fetching, fetched, started, completed = self.dispatcher.per_iteration

        yield from self._start_run(engine)  # STARTED
        step, fetch = engine.extensions.wrap("step", self.step), self._fetch_function(engine)
        while here.in_epoch or not (here.is_done() or engine.should_terminate):
            if not (is_resumed := here.in_epoch):
                yield from self._start_epoch(engine)  # EPOCH_STARTED
            state = here.counters = engine.state  # A handler may have replaced it.
            with self._epoch_may_end_early(engine):  # TERMINATE_SINGLE_EPOCH, EXCEPTION_RAISED
                if is_resumed:
                    yield from self._obey(engine)
                while here.epoch_iteration != state.epoch_length:
                    if state.iteration == state.max_iters and here.epoch_iteration:
                        self._safe_point(engine)
                        self.control.request("stop")
                        raise StopRequest("stop", at_max_iters=True)

                    state.batch = reports.batch_weight = None
                    if state.dataloader is not None:
                        engine.last_event_name = fetching.event
                        if not fetching.skip_from <= state.iteration < fetching.skip_until:
                            yield from self._fire(engine, fetching)  # GET_BATCH_STARTED
                    batch = fetch(fetcher.batches, END)
                    if batch is END and (batch := (yield from self._restart_data(engine))) is END:
                        break
                    fetcher.taken += 1
                    state.batch, state.output, batch = batch, None, None
                    if state.dataloader is not None:
                        engine.last_event_name = fetched.event
                        if not fetched.skip_from <= state.iteration < fetched.skip_until:
                            yield from self._fire(engine, fetched)  # GET_BATCH_COMPLETED

                    here.epoch_iteration += 1
                    state.iteration += 1
                    engine.last_event_name = started.event
                    if not started.skip_from <= state.iteration < started.skip_until:
                        yield from self._fire(engine, started)  # ITERATION_STARTED
                    if reported_keys or here.epoch_iteration == 1:  # The step may alter the batch.
                        reports.batch_weight = default_weight(state.batch)
                    state.output = step(engine, state.batch) if takes_engine else step(state.batch)
                    if state.output is not None:
                        reports.send(state.output)
                    here.ends_epoch = here.epoch_iteration == state.epoch_length
                    engine.last_event_name = completed.event
                    if not completed.skip_from <= state.iteration < completed.skip_until:
                        yield from self._fire(engine, completed)  # ITERATION_COMPLETED, a save
                else:
                    fetcher.finish(state.dataloader)
            self._end_epoch(engine)  # EPOCH_COMPLETED
            self._safe_point(engine)  # A save
            yield from self._obey(engine)

    def reset(self, is_fresh: bool) -> None:
        """Get ready for a run. The hook may then restore a saved one."""
        if is_fresh:
            self.reports.reset()
            self.state.epochs_are_equal = True
        # After `load_state_dict` a run finishes its epoch. After `terminate` it begins a new one.
        self._finishes_epoch = not self.control.get("stop")
        self.control.clear("stop", "end_epoch", "pause", "save", "safe_point")
        self.state.in_epoch = self.state.ends_epoch = self._has_fired_ending = False

    def run(self, engine: "Engine") -> Pausable:
        """One run, from STARTED to COMPLETED. It yields where it is paused."""
        stopped_early = False
        try:
            yield from self._run_epochs(engine)
        except RuntimeError as error:
            if voting := self.control.voting:
                voting.watch.explain(error)
            raise
        except StopRequest as request:
            if request.reason == "suspend":
                raise
            if request.reason == "end_epoch":
                raise RuntimeError(
                    "terminate_epoch() was called before the epoch's first batch, on STARTED or "
                    "EPOCH_STARTED. Call it from the step, or on a batch or iteration event."
                ) from None
            stopped_early = not request.at_max_iters
            self._fire_ending(engine)
            self.dispatcher.fire(engine, self._events[Events.TERMINATE])
        self._fire_ending(engine)
        self.dispatcher.fire_aside(engine, EndEvents.COMPLETING)
        is_skipped = self.control.get("stop") == "skip_completed"
        self._complete(engine, Events.COMPLETED, self.control.started_at, is_skipped)
        self.hook.finish(engine, stopped_early)
        engine.run_record.status = "stopped" if stopped_early else "finished"
        engine.logger.info("Run finished in %.3f s.", engine.state.times["COMPLETED"])

    def is_ending(self) -> bool:
        """At a safe point: whether the run will take no further step."""
        state, here = self.state.counters, self.state
        at_limit = state.iteration == state.max_iters if here.in_epoch else here.is_done()
        return at_limit or bool(self.control.get("stop"))

    def was_stopped_early(self) -> bool:
        """At the run's end: whether a request ended it, and not its limit."""
        state = self.state.counters
        return bool(self.control.get("stop")) and state.iteration != state.max_iters

    def handle_exception(self, engine: "Engine", error: BaseException) -> bool:
        """Give an exception to the EXCEPTION_RAISED handlers. False if there are none."""
        handlers = self._events[Events.EXCEPTION_RAISED]
        # After a signal, the error may be its doing, and the run must not be saved as it is.
        if not handlers.entries or self.control.get("suspend"):
            return False
        engine.logger.info("Handling %r.", error)
        self.dispatcher.fire(engine, handlers, error)
        return True

    def _fire(self, engine: "Engine", handlers: HandlerList) -> Iterable[None]:
        """Fire an event. The caller yields from the result, which handles any request."""
        self.dispatcher.fire(engine, handlers)
        handlers.update_skip()
        if handlers is self._iteration_completed:
            if self._epoch_check_at:
                handlers.skip_until = min(handlers.skip_until, self._epoch_check_at)
                if engine.state.iteration >= self._epoch_check_at:
                    self._epoch_check_at = 0
                    warn_of_long_epoch(engine)
            if voting := self.control.voting:
                handlers.skip_until = min(handlers.skip_until, voting.next_vote)
            if self.control.requests or (voting and engine.state.iteration >= voting.next_vote):
                self._safe_point(engine)
        return self._obey(engine) if self.control.requests else ()

    def _obey(self, engine: "Engine") -> Pausable:
        """Act on a request to stop, to end the epoch or to pause."""
        control = self.control
        control.agree(at_safe_point=False)
        if control.get("stop") or control.get("end_epoch"):
            raise StopRequest("stop" if control.get("stop") else "end_epoch")
        if control.get("pause"):
            self.dispatcher.fire(engine, self._events[Events.INTERRUPT])
            control.request("pause", False)
            yield

    def _safe_point(self, engine: "Engine") -> None:
        """Act on a request to save or to suspend, now that no handler is half way through."""
        control, requests = self.control, self.control.requests
        control.agree(at_safe_point=True)
        # An epoch's handlers belong to its last iteration, and may want its batch. Wait for them.
        ends_epoch = self.state.ends_epoch or "end_epoch" in requests
        if ends_epoch and not requests.keys() & {"stop", "pause"}:
            return
        if self.is_ending() and not (ends_epoch or requests.keys() & {"suspend", "pause"}):
            self._fire_ending(engine)
        requests.pop("safe_point", None)
        save = bool(requests.pop("save", False) or "suspend" in requests)
        if self.hook.safe_point(engine, save) and "suspend" in requests:
            raise StopRequest("suspend")

    def _fire_ending(self, engine: "Engine") -> None:
        if not self._has_fired_ending:
            self._has_fired_ending, means = True, self.reports.epoch.state_dict()
            self.dispatcher.fire_aside(engine, EndEvents.ENDING)
            self.reports.epoch.load_state_dict(means)  # A longer run may go on with this epoch.

    def _fetch_function(self, engine: "Engine") -> Callable[[Iterator[Any], Any], Any]:
        fetch = self.fetcher.next_group if self.fetcher.group_size else next
        return engine.extensions.wrap("data", fetch)

    def _open_pass(self, engine: "Engine") -> Iterator[Any]:
        if not self.fetcher.is_open:
            engine.extensions.wrap("data", self.fetcher.open)(engine.state.dataloader)
        return self.fetcher.batches

    def _start_run(self, engine: "Engine") -> Pausable:
        here, fetcher = self.state, self.fetcher
        engine.ranks.compare_lengths(engine.state.epoch_length)
        if voting := self.control.voting:  # Ranks may have different numbers of batches.
            voting.watch.batches = lambda: Batches(
                here.epoch_iteration, here.counters.epoch_length, fetcher.has_ended
            )
        self.control.started_at = self._epoch_started_at = time.perf_counter()
        engine.state.times.update(EPOCH_COMPLETED=0.0, COMPLETED=0.0)
        resumes = engine.run_record.is_restored
        entries = self.dispatcher.entries(Events.STARTED) if resumes else []
        once = [e for e in entries if e.handler is e.owner and not e.owner.runs_on_resume]
        # On a resume, what the first start reported is in the save.
        with reporting_to(None if resumes else self.reports), self.dispatcher.disabled(once):
            self.dispatcher.fire(engine, self._events[Events.STARTED])
            self.hook.after_started(engine)
        if resumes:
            engine.extensions.call_each(lambda extension: extension.after_resume(engine))
            self.fetcher.keeps_data = True
            self.hook.after_resume(engine)
        self._epoch_check_at = long_epoch_check(engine)
        self.control.vote()
        if not self.state.in_epoch:
            yield from self._obey(engine)

    def _start_epoch(self, engine: "Engine") -> Pausable:
        state, self._epoch_started_at = engine.state, time.perf_counter()
        state.epoch += 1
        self.reports.epoch.clear()
        set_epoch(state.dataloader, state.epoch - 1)
        yield from self._fire(engine, self._events[Events.EPOCH_STARTED])
        goes_on, length = self._finishes_epoch and not self.fetcher.keeps_data, state.epoch_length
        self.state.epoch_iteration = state.iteration % length if goes_on and length else 0
        self.fetcher.keeps_data = self.state.in_epoch = True
        self._open_pass(engine)

    @contextmanager
    def _epoch_may_end_early(self, engine: "Engine") -> Iterator[None]:
        """Catches what ends only the epoch: `terminate_epoch`, or an error that is handled."""
        control, dispatcher = self.control, self.dispatcher
        try:
            yield
        except StopRequest as request:
            if request.reason == "stop":
                self._abandon_epoch(engine)
            if request.reason != "end_epoch":
                raise
            handlers = self._events[Events.TERMINATE_SINGLE_EPOCH]
            dispatcher.fire(engine, handlers, self.state.epoch_iteration)
            self.fetcher.close()
        except Exception as error:
            # A rank cannot leave an epoch alone: the others are waiting for it in their step.
            may_go_on = dispatcher.entries(Events.EXCEPTION_RAISED) and control.all_ranks_failed()
            if not (may_go_on and self.handle_exception(engine, error)):
                raise

    def _end_epoch(self, engine: "Engine") -> None:
        self._epoch_check_at = 0
        while self.control.vote(has_batches=False):  # Other ranks may have more batches.
            if engine.should_terminate:
                self._abandon_epoch(engine)
                raise StopRequest("stop")
        is_skipped = self.control.get("end_epoch") == "skip_epoch_completed"
        with self.reports.ending_epoch(), gathering_any_lengths(engine.ranks.coordinator):
            if is_skipped:
                self._fire_waiting_triggers(engine, "iteration", "second")
            self._complete(engine, Events.EPOCH_COMPLETED, self._epoch_started_at, is_skipped)
        self.control.request("end_epoch", False)
        self.state.in_epoch = self.state.ends_epoch = False
        state = engine.state
        engine.logger.info("Epoch %d took %.3f s.", state.epoch, state.times["EPOCH_COMPLETED"])

    def _abandon_epoch(self, engine: "Engine") -> None:
        with self.reports.ending_epoch():
            self._fire_waiting_triggers(engine, "epoch", "iteration", "second")

    def _restart_data(self, engine: "Engine") -> Generator[None, None, Any]:
        """The data has ended. Returns the first batch of a new pass, or END to end the epoch."""
        state, fetcher, count = engine.state, self.fetcher, self.state.epoch_iteration
        fetch = self._fetch_function(engine)
        if not fetcher.is_open and (batch := fetch(self._open_pass(engine), END)) is not END:
            return batch  # The pass had not ended: `set_data` dropped it.
        fetcher.has_ended = True
        if state.epoch_length is None:
            state.epoch_length = count
            fetcher.measured_length = fetcher.taken if fetcher.group_size else count
            if not count:
                if engine.ranks.coordinator.size == 1:  # Or other ranks may have had batches.
                    warn("the data gave no batch. A generator that was used up stays empty.")
                state.max_epochs = state.max_epochs or state.epoch
            elif state.max_iters is not None and state.max_iters < math.inf:
                state.max_epochs = math.ceil(state.max_iters / count)
            return END
        yield from self._fire(engine, self._events[Events.DATALOADER_STOP_ITERATION])
        fetcher.close()
        state.batch = None
        # As in Ignite, the fetch is announced again if another event came in between.
        if engine.last_event_name != Events.DATALOADER_STOP_ITERATION:
            yield from self._fire(engine, self._events[Events.GET_BATCH_STARTED])
        batch = fetch(self._open_pass(engine), END)
        fetcher.has_ended |= batch is END
        if batch is END and not self.state.is_done():
            warn(
                f"Data iterator can not provide data anymore, at iteration {state.iteration}. An "
                "iterator or generator can be read only once: pass a DataLoader, a list, or an "
                "object whose __iter__ starts again."
            )
            if state.max_epochs is None and not count:
                self.control.request("stop")  # Empty epochs would never reach max_iters.
        return batch

    def _complete(self, engine: "Engine", event: Events, began: float, is_skipped: bool) -> None:
        """Fire the event that ends an epoch or a run. Its handlers see the time so far."""
        engine.state.times[event.name] = time.perf_counter() - began
        if not is_skipped:
            self.dispatcher.fire(engine, self._events[event])
            engine.state.times[event.name] = time.perf_counter() - began

    def _fire_waiting_triggers(self, engine: "Engine", *units: str) -> None:
        """Run the `(n, unit)` triggers that waited for an EPOCH_COMPLETED that will not fire."""
        handlers = self._events[Events.EPOCH_COMPLETED]
        waiting = [entry for entry in handlers.entries if entry.unit in units]
        if self.state.ends_epoch and waiting:
            self.dispatcher.fire(engine, handlers, only=waiting)
