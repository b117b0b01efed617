"""Stops a run at the first NaN or infinity."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from stoker.distributed.fsdp import to_local
from stoker.engine import Engine, Extension
from stoker.events import Events
from stoker.extensions.log_report import LogReport
from stoker.media import Media
from stoker.reporting.keys import KeysLike
from stoker.reporting.values import Number

_NEVER = torch.iinfo(torch.int64).max


class FailOnNonFinite(Extension):
    """Raises a `RuntimeError` that names the key and the iteration of a NaN or infinity.

    A value on the CPU raises as it is reported. One on an accelerator is checked there without a
    wait, and raises at the next row of the log, epoch's end or `state_dict()`, so no checkpoint is
    saved after it. Before each checkpoint it also checks the parameters of the named objects.

    >>> trainer = Engine(lambda batch: {"loss": batch})
    >>> trainer.extend(FailOnNonFinite())
    >>> trainer.run([1.0, math.inf])
    Traceback (most recent call last):
    RuntimeError: 'loss' is inf at iteration 2. ...

    Args:
        keys: The names or glob patterns of the keys to check. By default, all.
    """

    priority = math.inf
    runs_on_resume = modifies_objects = reports_any_key = False

    def __init__(self, keys: KeysLike = None) -> None:
        self._keys = keys
        self._first_bad: dict[str, torch.Tensor] = {}
        self._failure: str | None = None

    def attach(self, engine: Engine) -> None:
        self._engine = weakref.proxy(engine)
        engine.listen(self._inspect, self._keys)
        engine.register_events(LogReport.ROW_LOGGED)
        engine.add_event_handler(Events.STARTED, self._begin)
        engine.add_event_handler(LogReport.ROW_LOGGED | Events.TERMINATE, self._check)
        engine.add_event_handler(Events.COMPLETED(priority=-math.inf), self._check)

    def __call__(self, engine: Engine) -> None:
        self._check()

    def state_dict(self) -> dict[str, Any]:
        self._check()
        return {}

    def before_save(self, engine: Engine, parameters: Mapping[str, torch.Tensor]) -> None:
        """A step may ruin the weights and still report a finite loss, which it took before."""
        for name, parameter in parameters.items():
            if not is_lazy(parameter) and parameter.requires_grad and not _is_finite(parameter):
                raise RuntimeError(
                    f"{name} holds NaN or infinity at iteration {engine.state.iteration}, so it "
                    "is not saved. Try a lower learning rate or gradient clipping."
                )

    def _begin(self) -> None:
        self._first_bad, self._failure = {}, None

    def _inspect(self, key: str, value: Number | Media, weight: Number) -> None:
        if isinstance(value, float):
            if not math.isfinite(value):
                self._fail(key, str(value), self._engine.state.iteration)
        elif isinstance(value, torch.Tensor):
            bad = torch.where(value.isfinite(), _NEVER, self._engine.state.iteration)
            self._first_bad[key] = torch.minimum(self._first_bad.get(key, bad), bad)

    def _check(self) -> None:
        if self._failure is not None:  # A handler may have swallowed it.
            raise RuntimeError(self._failure)
        first_bad, self._first_bad = self._first_bad, {}
        iteration, key = min(((int(at), k) for k, at in first_bad.items()), default=(_NEVER, ""))
        if iteration != _NEVER:
            self._fail(key, "NaN or infinite", iteration)

    def _fail(self, key: str, value: str, iteration: int) -> None:
        self._failure = self._failure or (
            f"{key!r} is {value} at iteration {iteration}. Try a lower learning rate or gradient "
            "clipping, and check that batch. If this key may be non-finite, name the others in "
            "FailOnNonFinite(keys=[...])."
        )
        raise RuntimeError(self._failure)


def _is_finite(parameter: Any) -> bool:
    """By its least and greatest value, which takes no copy."""
    values = to_local(parameter)
    values = torch.view_as_real(values) if values.is_complex() else values
    return not values.numel() or all(math.isfinite(bound) for bound in values.aminmax())
