"""The `keys=` argument: names or glob patterns that pick reported values."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from stoker.messages import describe

KeysLike = str | Iterable[str] | None


class Keys:
    """A selection of keys. None selects all. A name selects itself, brackets and all."""

    def __init__(self, keys: KeysLike) -> None:
        self.patterns: list[str] | None = None
        if keys is not None:
            several = isinstance(keys, Iterable) and not isinstance(keys, str)
            given = list(keys) if several else [keys]
            self.patterns = [key for key in given if isinstance(key, str)]
            if len(self.patterns) < len(given):
                raise TypeError(
                    f"keys= is {describe(keys)}, but takes names or patterns, such as "
                    '["loss", "val/*"].'
                )

    def __contains__(self, key: str) -> bool:
        return self.patterns is None or any(matches(key, pattern) for pattern in self.patterns)

    def unmatched(self, keys: Iterable[str]) -> list[str]:
        """The patterns that select none of these keys."""
        keys = list(keys)
        return [p for p in self.patterns or () if not any(matches(key, p) for key in keys)]


def matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)
