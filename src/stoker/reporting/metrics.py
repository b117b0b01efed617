"""Keeps `state.metrics` up to date without touching what handlers wrote there."""

from collections.abc import Container, Mapping
from typing import Any


class Published:
    """Remembers which entries of a metrics dict are the engine's own.

    An entry is ours while it is the very object that we put there. Once a handler has assigned to
    it, it is the handler's.
    """

    def __init__(self) -> None:
        self._ours: dict[str, object] = {}

    def put(self, metrics: dict[str, Any], values: Mapping[str, object]) -> None:
        for key, value in values.items():
            if key not in metrics or self._owns(metrics, key):
                metrics[key] = self._ours[key] = value

    def withdraw(self, metrics: dict[str, Any], keep: Container[str] = ()) -> None:
        for key in [key for key in self._ours if key not in keep]:
            if self._owns(metrics, key):
                del metrics[key]
            del self._ours[key]

    def _owns(self, metrics: dict[str, Any], key: str) -> bool:
        return key in self._ours and metrics.get(key) is self._ours[key]
