"""Works on several files at once, so that their waits for the disk or the network overlap."""

import threading
from collections.abc import Callable, Collection
from typing import TypeVar

Item = TypeVar("Item")

_THREADS = 4


def for_each(items: Collection[Item], work: Callable[[Item], object]) -> None:
    """The first error ends it. Not an executor, which takes no work while Python exits."""
    waiting, errors = list(items)[::-1], list[BaseException]()

    def take_turns() -> None:
        while not errors:
            try:
                item = waiting.pop()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    count = min(_THREADS, len(waiting)) - 1
    threads = [threading.Thread(target=take_turns, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        take_turns()
        if not errors or isinstance(errors[0], Exception):  # Ctrl-C waits for nothing.
            for thread in threads:
                thread.join()
    finally:
        waiting.clear()
    if errors:
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
