"""`Engine`: starts, steers and ends runs."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from stoker.engine.extensible import Extensible
from stoker.engine.feed import check_data, enclosing_data
from stoker.engine.joining import joined
from stoker.engine.keeper import Departure
from stoker.engine.limits import load_position, plan_run, save_position
from stoker.engine.state import State
from stoker.engine.steering import Pausable
from stoker.reporting.reports import receiver
from stoker.storage.folder import Name
from stoker.storage.record import RunRecord, Start


class Engine(Extensible):
    """Calls a step on each batch, fires events, and averages what is reported.

    The step takes `(engine, batch)`, or only the batch. `out` is the folder for the run's files.
    In a process group, all ranks run it together, unless it is to run `alone`.

    >>> engine = Engine(lambda batch: {"double": 2 * batch})
    >>> engine.run([1, 2, 3], max_epochs=2).metrics
    {'double': 4.0}
    """

    def __init__(
        self, process_function: Callable[..., Any], *, out: Name | None = None, alone: bool = False
    ) -> None:
        super().__init__(process_function, out)
        self._joins = not alone
        self._user_keys: list[str] = []
        self._inside_run = False
        self.run_record = RunRecord()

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
        if self._inside_run:
            raise RuntimeError(
                "run() was called on an engine from inside its own run. To evaluate, run a second "
                "engine, or use stoker.extensions.Evaluate."
            )
        check_data(data)
        if self._running is None:
            self._keeper = next(filter(None, (e._run_keeper for e in self._extensions)), None)
        with joined(self), self._keeper.hold(self) if self._keeper else nullcontext():
            if self._prepare_run(data, max_epochs, max_iters, epoch_length):
                self._advance()
        return self.state

    def terminate(self, skip_completed: bool = False) -> None:
        """End the run after the event that is firing. TERMINATE fires, and then COMPLETED."""
        self.should_terminate = "skip_completed" if skip_completed else True

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after the event that is firing. The next one starts the data again."""
        self.should_terminate_single_epoch = (
            "skip_epoch_completed" if skip_epoch_completed else True
        )

    def interrupt(self) -> None:
        """Make `run` return after the event that is firing. The next `run` goes on from there."""
        self.should_interrupt = True

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batch, and those after it, from other data. The epoch keeps its length."""
        check_data(data)
        self.state.dataloader = data
        self._keeps_data = True
        self._feed.reset()

    @property
    def state_dict_user_keys(self) -> list[str]:
        """Append the names of your own attributes of the state, to have them saved."""
        return self._user_keys

    def state_dict(self) -> OrderedDict[str, Any]:
        """`epoch_length`, `iteration`, the run's limit and the user's keys."""
        return save_position(self.state, self._user_keys)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set where the next run starts. `epoch` may stand in place of `iteration`."""
        load_position(self.state, state_dict, self._user_keys)

    def _prepare_run(
        self,
        data: Iterable[Any] | None,
        max_epochs: int | None,
        max_iters: int | None,
        epoch_length: int | None,
    ) -> bool:
        """False if a saved run turns out to have finished."""
        paused = self._running is not None
        is_shared = self._reports.epoch._exchange is not None  # Other ranks may have all the data.
        resumes = self._keeper is not None and self._keeper.resumes
        if resumes and (max_epochs, max_iters) != (None, None):
            self.state.max_epochs = self.state.max_iters = None  # The counters come from the save.
        fresh = plan_run(
            self.state,
            data,
            max_epochs,
            max_iters,
            epoch_length,
            paused=paused,
            may_be_empty=is_shared,
        )
        self._prepare_state()
        if fresh and self._running is not None:
            self._running.close()
        # Counters that were set back to 0 mean the same, and are what extensions go by.
        from_scratch = self._running is None and self.state.iteration == 0 and not resumes
        if from_scratch:
            self._reports.reset()
            self._epochs_are_equal = True
        if self._running is None:
            start: Start = "resumed" if resumes else "fresh" if from_scratch else "continued"
            self.run_record = RunRecord(start)
        self.files._begin(from_scratch)
        if not self._keeps_data:
            self.state.dataloader = data
        if self._keeper and self._running is None and not self._keeper.restore(self, data):
            return False
        self.logger.info(
            "Run %s at iteration %d.", "starts" if from_scratch else "goes on", self.state.iteration
        )
        if self._running is None:
            self._running = self._guarded_run()
        return True

    def _advance(self) -> None:
        """Run to the end, or to the next `interrupt`."""
        assert self._running is not None
        self._inside_run = True
        reports_token = receiver.set(self._reports)
        data_token = enclosing_data.set((*enclosing_data.get(), self.state.dataloader))
        try:
            next(self._running, None)
        finally:
            enclosing_data.reset(data_token)
            receiver.reset(reports_token)
            self._inside_run = False

    def _guarded_run(self) -> Pausable:
        try:
            yield from self._run_epochs()
        except (GeneratorExit, Departure):  # A paused run was given up, or a signal came.
            raise
        except BaseException as error:
            if self._team:  # The run ends here, whatever a handler makes of the error.
                self._team.group.leave()
            if not self._offer(error):
                raise
        finally:
            self._running = None
            self._keeps_data = False
            self._feed.reset()
            self._close_extensions()
