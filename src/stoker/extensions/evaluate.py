"""Runs a second engine on held-out data."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from stoker.arguments import check_flags
from stoker.data.parts import is_read_once
from stoker.engine import EndEvents, Engine, Extension, Trigger, required_trigger
from stoker.events import Events, Priority
from stoker.extensions import evaluation
from stoker.extensions.evaluation import EvaluatedModel, ModelLike
from stoker.extensions.stale_results import StaleResults
from stoker.messages import describe, warn
from stoker.reporting.reports import report
from stoker.reporting.values import one_element
from stoker.reporting.window import Window


class Evaluate(Extension):
    """Runs a step function or a second engine over held-out data, and reports `val/...`.

    It reports the evaluator's means, metrics and media. Later handlers find the numbers in
    `state.metrics`, along with metrics that are not one number, such as a confusion matrix.

    It runs without gradients, with the model in eval mode. Afterwards each submodule has its own
    mode back, and the RNG states of torch, NumPy, `random` and the loaders' generators are as they
    were. So evaluating does not change training.

    >>> trainer = Engine(lambda batch: None)
    >>> trainer.extend(Evaluate(None, lambda batch: {"loss": batch}, [1.0, 2.0]))
    >>> trainer.run([0]).metrics
    {'val/loss': 1.5}

    Args:
        model: What to put in eval mode: a module, an `EMA`, a list of them, or None. An `EMA`'s
            average is swapped into its model. An optimizer with `train()` and `eval()`, as the
            schedule-free ones have, may stand in the list.
        evaluator: A step function, or an engine.
        data: The batches. It is read at each evaluation, so a generator is refused.
        name: The prefix of the keys. Each `Evaluate` of an engine needs its own.
        trigger: When to evaluate.
        at_end: Whether to evaluate also when the run ends, unless it just has.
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
        order = "The order is Evaluate(model, val_step, val_loader)."
        self._evaluated = EvaluatedModel(model, order)
        self._models = self._evaluated.modules  # Checkpoints hold an extension's own modules.
        evaluation.check_has_batches(data)
        if is_read_once(data):  # Of any other iterator, the next evaluation tells.
            raise TypeError(f"the evaluation data is {describe(data)} {evaluation.READ_ONCE}")
        self._data = self.owned_data = data
        if not isinstance(name, str) or not name or name.endswith("/"):
            raise ValueError(f'name= is {describe(name)}, not a word such as "val" or "test".')
        check_flags(at_end=at_end)
        self.name, self.trigger = name, required_trigger(trigger)
        self.evaluator, self._runs_at_end = evaluation.as_engine(evaluator), at_end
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
        if any(isinstance(it, Evaluate) and it.name == self.name for it in engine.extensions):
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
        evaluation.run_evaluator(engine, self.name, self._evaluated, self.evaluator, self._data)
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
        evaluation.warn_of_padding(self._data)
        shared = self._data is engine.state.dataloader
        if shared and getattr(self._data, "persistent_workers", False):
            warn(
                "Evaluate was given the training loader, whose persistent workers serve one pass "
                "at a time, so evaluating changes what training reads. Give it a second loader."
            )
