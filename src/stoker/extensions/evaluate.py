"""Runs a second engine on held-out data."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from stoker.data.parts import is_read_once, length_of, parts_of
from stoker.distributed import world_size
from stoker.distributed.ddp import sync_buffers
from stoker.distributed.fsdp import sharded_modules
from stoker.engine import EndEvents, Engine, Extension, Trigger, check_data, required_trigger
from stoker.events import Events, Priority
from stoker.extensions.evaluated_model import EvaluatedModel, ModelLike
from stoker.extensions.extra_forward_passes import ExtraForwardPasses
from stoker.extensions.stale_results import StaleResults
from stoker.messages import describe, warn
from stoker.reporting.reports import report
from stoker.reporting.values import one_element
from stoker.reporting.window import Window
from stoker.rng import fork_rng

_READ_ONCE = (
    "that can be read only once. Pass a DataLoader, a list, or an object whose __iter__ "
    "starts again."
)


class Evaluate(Extension):
    """Runs an engine or step function over `data`, and reports its results as `name/...`.

    It runs without gradients, with `model` (a module, an `EMA`, several, or None) in eval mode.
    Each submodule's mode and training's RNG state are restored afterwards. With `at_end` it also
    evaluates when the run ends, unless it just has.

    >>> trainer = Engine(lambda batch: None)
    >>> trainer.extend(Evaluate(None, lambda batch: {"loss": batch}, [1.0, 2.0]))
    >>> trainer.run([0]).metrics
    {'val/loss': 1.5}
    """

    priority = Priority.WRITER
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(
        self,
        model: ModelLike,
        evaluator: Engine | Callable[..., Any],
        data: Iterable[Any],
        *,
        name: str = "val",
        trigger: Trigger = (1, "epoch"),
        at_end: bool = False,
    ) -> None:
        self._evaluated = EvaluatedModel(
            model, "The order is Evaluate(model, val_step, val_loader)."
        )
        self._models = self._evaluated.modules  # Checkpoints hold an extension's own modules.
        check_has_batches(data)
        if is_read_once(data):  # Of any other iterator, the next evaluation tells.
            raise TypeError(f"the evaluation data is {describe(data)} {_READ_ONCE}")
        self._data = self.owned_data = data
        if not isinstance(name, str) or not name or name.endswith("/"):
            raise ValueError(f'name= is {describe(name)}, not a word such as "val" or "test".')
        if not isinstance(at_end, bool):
            raise TypeError(f"at_end= is {describe(at_end)}, not True or False.")
        self.name, self.trigger = name, required_trigger(trigger)
        self.evaluator, self._runs_at_end = as_engine(evaluator), at_end
        self._evaluated_at: int | None = None  # The iteration.
        self._before_end: dict[str, Any] | None = None
        self._stale = StaleResults()
        self._window = Window()  # For the media. The means are in the evaluator's metrics.
        self.evaluator.listen(self._window.add)

    def attach(self, engine: Engine) -> None:
        if engine is self.evaluator:
            raise ValueError(
                "an engine cannot evaluate itself. Give Evaluate a step function of its own."
            )
        for other in engine.handlers():
            if isinstance(other.handler, Evaluate) and other.handler.name == self.name:
                raise ValueError(
                    f"two Evaluate extensions are named {self.name!r}, so their results would be "
                    'averaged together. Give one another name, such as name="test".'
                )
        self._evaluated.attach(engine)
        engine.add_event_handler(Events.STARTED(priority=math.inf), self._begin)
        engine.add_event_handler(Events.STARTED, self._check_setup)
        if self._runs_at_end:
            engine.register_events(EndEvents.ENDING)
            engine.add_event_handler(EndEvents.ENDING, self._at_end)

    def __call__(self, engine: Engine) -> None:
        self._window.clear()
        self._evaluated_at = int(engine.state.iteration)
        run_evaluator(engine, self.name, self._evaluated, self.evaluator, self._data)
        results: dict[str, Any] = dict(self._window.media)
        for key, value in self.evaluator.state.metrics.items():
            # What cannot be averaged, such as a confusion matrix, is still there for handlers.
            number = one_element(value)
            engine.state.metrics[f"{self.name}/{key}"] = value if number is None else number
            if number is not None:
                results[key] = number
        report({f"{self.name}/{key}": value for key, value in results.items()}, weight=1)

    def after_resume(self, engine: Engine) -> None:
        """A run that goes on has not had the evaluation of its earlier end."""
        if self._before_end is not None:
            for key in self._own_metrics(engine):
                del engine.state.metrics[key]
            engine.state.metrics.update(self._before_end["metrics"])
            self._evaluated_at, self._before_end = self._before_end["evaluated_at"], None

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated_at": self._evaluated_at, "before_end": self._before_end}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._evaluated_at, self._before_end = state.get("evaluated_at"), state.get("before_end")

    def _begin(self, engine: Engine) -> None:
        if engine.run_record.start == "fresh":
            self._evaluated_at = self._before_end = None
        elif not engine.run_record.is_restored:
            self.after_resume(engine)

    def _at_end(self, engine: Engine) -> None:
        if self._evaluated_at != engine.state.iteration:
            own = self._own_metrics(engine).items()
            metrics = {key: value for key, value in own if isinstance(value, float | torch.Tensor)}
            self._before_end = {"evaluated_at": self._evaluated_at, "metrics": metrics}
            self(engine)

    def _own_metrics(self, engine: Engine) -> dict[str, Any]:
        return {k: v for k, v in engine.state.metrics.items() if str(k).startswith(f"{self.name}/")}

    def _check_setup(self, engine: Engine) -> None:
        self._stale.watch(engine, self, self.evaluator)
        warn_of_padding(self._data)
        shared = self._data is engine.state.dataloader
        if shared and getattr(self._data, "persistent_workers", False):
            warn(
                "Evaluate was given the training loader, whose persistent workers serve one pass "
                "at a time, so evaluating changes what training reads. Give it a second loader."
            )


def as_engine(evaluator: Any) -> Engine:
    if not isinstance(evaluator, Engine) and hasattr(evaluator, "add_event_handler"):
        raise TypeError(
            "the evaluator is another library's engine. Build it with stoker.Engine, or pass "
            "its step function."
        )
    return evaluator if isinstance(evaluator, Engine) else Engine(evaluator)


def run_evaluator(
    engine: Engine, name: str, model: EvaluatedModel, evaluator: Engine, data: Iterable[Any]
) -> None:
    """Inside `engine`'s run. Each rank's evaluator goes at its own pace, and they share means."""
    state = evaluator.state
    state.max_epochs = state.max_iters = None  # Start afresh, however the last one ended.
    state.metrics.clear()
    with (
        fork_rng(_generators(data) + _generators(engine.state.dataloader)),
        model.in_eval_mode(),
        torch.no_grad(),
        evaluator.ranks.nested_in(engine.ranks, name),
        ExitStack() as undo,
    ):
        if engine.ranks.all_have(name):
            sync_buffers(model.modules)
            has_passes = any(isinstance(e, ExtraForwardPasses) for e in evaluator.extensions)
            if sharded_modules(model.modules) and not has_passes:
                # Before the handlers that reset whatever the step collects.
                passes = ExtraForwardPasses(model.modules)
                undo.enter_context(evaluator.add_event_handler(Events.STARTED, passes))
        with model.applied():
            evaluator.run(data)
    has_results = evaluator.state.iteration or evaluator.state.metrics
    if not has_results and not evaluator.should_terminate and not _is_a_share(data):
        raise ValueError(f"the {name!r} data gave no batch, like data {_READ_ONCE}")


def check_has_batches(data: Iterable[Any]) -> None:
    check_data(data)
    if data is None or (length_of(data) == 0 and not _is_a_share(data)):
        raise ValueError(
            "the evaluation data has no batches. Check the split, and drop_last= on its loader."
        )


def warn_of_padding(data: object) -> None:
    for sampler in parts_of(data):
        may_pad = isinstance(sampler, DistributedSampler)
        if may_pad and (size := length_of(sampler.dataset)) != sampler.total_size:
            warn(
                f"the evaluation's DistributedSampler makes {sampler.total_size} samples out "
                f"of {size}, so its means are off. Use stoker.data.ShardSampler(dataset)."
            )


def _generators(data: object) -> list[torch.Generator]:
    candidates = [getattr(part, "generator", None) for part in parts_of(data)]
    return [candidate for candidate in candidates if isinstance(candidate, torch.Generator)]


def _is_a_share(data: object) -> bool:
    """Whether it may be empty because other ranks have all the samples."""
    return world_size() > 1 and length_of(getattr(data, "dataset", None)) != 0
