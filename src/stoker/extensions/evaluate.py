"""Runs a second engine on held-out data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.utils.data import DistributedSampler

from stoker.checkpointing.modules import set_modes
from stoker.data.parts import is_read_once, length_of, parts_of
from stoker.distributed import world_size
from stoker.distributed.ddp import sync_buffers
from stoker.distributed.fsdp import sharded_modules
from stoker.engine import Engine, Extension, Trigger, check_data, required_trigger
from stoker.events import Events, Priority
from stoker.extensions.extra_forward_passes import ExtraForwardPasses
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

    It runs without gradients, with `model` (a module, several, or None) in eval mode. Each
    submodule's mode and training's RNG state are restored afterwards.

    >>> trainer = Engine(lambda batch: None)
    >>> trainer.extend(Evaluate(None, lambda batch: {"loss": batch}, [1.0, 2.0]))
    >>> trainer.run([0]).metrics
    {'val/loss': 1.5}
    """

    priority = Priority.WRITER
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(
        self,
        model: Module | Iterable[Module] | None,
        evaluator: Engine | Callable[..., Any],
        data: Iterable[Any],
        *,
        name: str = "val",
        trigger: Trigger = (1, "epoch"),
    ) -> None:
        self._models = _modules(model)
        self._data = self.owned_data = _repeatable(data)
        if not isinstance(name, str) or not name or name.endswith("/"):
            raise ValueError(f'name= is {describe(name)}, not a word such as "val" or "test".')
        if not isinstance(evaluator, Engine) and hasattr(evaluator, "add_event_handler"):
            raise TypeError(
                "the evaluator is another library's engine. Build it with stoker.Engine, or pass "
                "its step function."
            )
        self.name, self.trigger = name, required_trigger(trigger)
        self.evaluator = evaluator if isinstance(evaluator, Engine) else Engine(evaluator)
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
        engine.add_event_handler(Events.STARTED, self._check_loader)

    def __call__(self, engine: Engine) -> None:
        state = self.evaluator.state
        state.max_epochs = state.max_iters = None  # Start afresh, however the last one ended.
        state.metrics.clear()
        self._window.clear()
        generators = _generators(self._data) + _generators(engine.state.dataloader)
        with (
            fork_rng(generators),
            _eval_mode(self._models),
            torch.no_grad(),
            self._on_all_ranks(engine),
        ):
            self.evaluator.run(self._data)
        has_results = self.evaluator.state.iteration or self.evaluator.state.metrics
        if not has_results and not self.evaluator.should_terminate and not _is_a_share(self._data):
            raise ValueError(f"the {self.name!r} data gave no batch, like data {_READ_ONCE}")

        results: dict[str, Any] = dict(self._window.media)
        for key, value in self.evaluator.state.metrics.items():
            # What cannot be averaged, such as a confusion matrix, is still there for handlers.
            number = one_element(value)
            engine.state.metrics[f"{self.name}/{key}"] = value if number is None else number
            if number is not None:
                results[key] = number
        report({f"{self.name}/{key}": value for key, value in results.items()}, weight=1)

    @contextmanager
    def _on_all_ranks(self, engine: Engine) -> Iterator[None]:
        """Each rank's evaluator runs at its own pace. They exchange only means."""
        with self.evaluator.ranks.nested_in(engine.ranks, self.name), ExitStack() as undo:
            if engine.ranks.all_have(self.name):
                sync_buffers(self._models)
                has_passes = any(
                    isinstance(e, ExtraForwardPasses) for e in self.evaluator.extensions
                )
                if sharded_modules(self._models) and not has_passes:
                    # Before the handlers that reset whatever the step collects.
                    passes = ExtraForwardPasses(self._models)
                    undo.enter_context(self.evaluator.add_event_handler(Events.STARTED, passes))
            yield

    def _check_loader(self, engine: Engine) -> None:
        for sampler in parts_of(self._data):
            may_pad = isinstance(sampler, DistributedSampler)
            if may_pad and (size := length_of(sampler.dataset)) != sampler.total_size:
                warn(
                    f"the evaluation's DistributedSampler makes {sampler.total_size} samples out "
                    f"of {size}, so its means are off. Use stoker.data.ShardSampler(dataset)."
                )
        shared = self._data is engine.state.dataloader
        if shared and getattr(self._data, "persistent_workers", False):
            warn(
                "Evaluate was given the training loader, whose persistent workers serve one pass "
                "at a time, so evaluating changes what training reads. Give it a second loader."
            )


@contextmanager
def _eval_mode(models: list[Module]) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        set_modes(modes)


def _generators(data: object) -> list[torch.Generator]:
    candidates = [getattr(part, "generator", None) for part in parts_of(data)]
    return [candidate for candidate in candidates if isinstance(candidate, torch.Generator)]


def _modules(model: Any) -> list[Module]:
    if model is None:
        return []
    if isinstance(model, dict):
        model = list(model.values())
    models = list(model) if isinstance(model, list | tuple | set | Iterator) else [model]
    if not all(isinstance(member, Module) for member in models):
        raise TypeError(
            f"the model is {describe(model)}, not a module, a list of modules or None. The order "
            "is Evaluate(model, val_step, val_loader)."
        )
    return models


def _is_a_share(data: object) -> bool:
    """Whether it may be empty because other ranks have all the samples."""
    return world_size() > 1 and length_of(getattr(data, "dataset", None)) != 0


def _repeatable(data: Iterable[Any]) -> Iterable[Any]:
    check_data(data)
    if data is None or (length_of(data) == 0 and not _is_a_share(data)):
        raise ValueError(
            "the evaluation data has no batches. Check the split, and drop_last= on its loader."
        )
    if is_read_once(data):  # Of any other iterator, the next evaluation tells.
        raise TypeError(f"the evaluation data is {describe(data)} {_READ_ONCE}")
    return data
