"""Ends a run that has stopped improving."""

from stoker.arguments import non_negative, whole_number
from stoker.engine import Engine, Trigger
from stoker.extensions.monitor import Monitor, explains_arguments


class EarlyStopping(Monitor):
    """Ends a run whose key has stopped improving.

    >>> trainer = Engine(lambda batch: {"loss": 1.0})
    >>> trainer.extend(EarlyStopping(minimize="loss", patience=2))
    >>> trainer.run([0], max_epochs=100).epoch
    3

    Args:
        minimize: The reported key that is better when lower. Give exactly one of the two.
        maximize: The reported key that is better when higher.
        patience: The run ends on this many checks in a row without an improvement.
        min_delta: An improvement must beat the best value by more than this.
        after: How many checks to ignore at first.
        trigger: When to check the key's mean since the last check. By default it checks each
            evaluation, or once per epoch at a key of the step.

    Attributes:
        best (float | None): The best value so far.
    """

    modifies_objects = reports_any_key = False

    @explains_arguments
    def __init__(
        self,
        *,
        minimize: str | None = None,
        maximize: str | None = None,
        patience: int,
        min_delta: float = 0,
        after: int = 0,
        trigger: Trigger | None = None,
    ) -> None:
        super().__init__(minimize, maximize, trigger, after)
        self._patience = whole_number("patience", patience, 1)
        self._threshold = non_negative("min_delta", min_delta)

    @property
    def wants_to_stop(self) -> bool:  # type: ignore[override]
        before_end = self._before_end or {}  # A check at the run's end stops nothing.
        return bool(before_end.get("bad_looks", self._bad_checks) >= self._patience)

    def _after_check(self, value: float, improved: bool, engine: Engine | None) -> None:
        is_ending = self._before_end is not None
        if engine and self.wants_to_stop and not (is_ending or engine.should_terminate):
            engine.logger.info("Stopping: %r has not improved on %s.", self._key, self.best)
            engine.terminate()
