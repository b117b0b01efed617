"""Keeps `state.metrics` up to date without touching what handlers wrote there."""

from collections.abc import Mapping
from typing import Any

from stoker.media import Media


class MetricsView:
    """Remembers which entries of a state's metrics are the engine's own.

    An entry is ours while it is the very object that we put there. Once a handler has assigned to
    it, it is the handler's.
    """

    def __init__(self, state: Any) -> None:
        self.state = state
        self._ours: dict[str, object] = {}
        self._from_handlers: set[str] = set()

    def put_latest(self, key: str, value: object, weight: object) -> None:
        """Show later handlers what one has just reported."""
        if not isinstance(value, Media):
            self._from_handlers.add(key)
            self._put(key, value)

    def put_means(self, means: Mapping[str, float]) -> None:
        """Show an epoch's means, and no earlier mean of a key that the step has ceased to send."""
        for key in self._ours.keys() - means.keys() - self._from_handlers:
            self._withdraw(key)
        for key, mean in means.items():
            self._put(key, mean)

    def clear(self) -> None:
        for key in list(self._ours):
            self._withdraw(key)

    def state_dict(self) -> dict[str, list[str]]:
        ours = [key for key in self._ours if self._owns(key)]
        return {"ours": ours, "from_handlers": sorted(self._from_handlers)}

    def load_state_dict(self, saved: Mapping[str, list[str]]) -> None:
        """Call it once `state.metrics` has been restored."""
        metrics = self.state.metrics
        self._ours = {key: metrics[key] for key in saved["ours"] if key in metrics}
        self._from_handlers = set(saved["from_handlers"])

    def _put(self, key: str, value: object) -> None:
        if key not in self.state.metrics or self._owns(key):
            self.state.metrics[key] = self._ours[key] = value

    def _withdraw(self, key: str) -> None:
        if self._owns(key):
            del self.state.metrics[key]
        del self._ours[key]

    def _owns(self, key: str) -> bool:
        return key in self._ours and self.state.metrics.get(key) is self._ours[key]
