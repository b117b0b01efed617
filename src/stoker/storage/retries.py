"""Tries work on files again after a fault that may pass."""

import errno
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

VARIABLE = "STOKER_RETRY_SECONDS"
ON_DISK, ON_SHARED_DISK, ON_NETWORK = 3.0, 10.0, 60.0

_FIRST_PAUSE, _LONGEST_PAUSE, _LEAST_TRIES = 0.01, 5.0, 3
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_LASTING = (errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.ENOSYS)
_GIVEN_UP = "stoker_has_retried"
_NEVER = threading.Event()


def may_pass(error: Exception) -> bool:
    """A full disk may, and so may a refusal: Windows refuses a file that a reader has open."""
    is_fault = isinstance(error, OSError) and not isinstance(error, _ANSWERS)
    return is_fault and getattr(error, "errno", None) not in _LASTING


def patience(default: float) -> float:
    """For how many seconds a fault is tried again."""
    text = os.environ.get(VARIABLE) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{VARIABLE} is {text!r}, not a number of seconds such as 600.")
    return seconds


def retry(
    action: Callable[[], Result],
    path: str | os.PathLike[str],
    seconds: float | None = None,
    passes: Callable[[Exception], bool] = may_pass,
    abandoned: threading.Event = _NEVER,
) -> Result:
    """The action must do all its work afresh: after a failed `fsync`, the data may be gone.

    What a call inside the action has given up on is not tried again.
    """
    pause, tries, deadline = _FIRST_PAUSE, 0, math.inf
    while True:
        try:
            return action()
        except Exception as error:
            if not passes(error) or hasattr(error, _GIVEN_UP):
                raise
            limit = patience(ON_DISK) if seconds is None else seconds
            tries, deadline = tries + 1, min(deadline, time.monotonic() + limit)
            is_over = tries >= _LEAST_TRIES and time.monotonic() >= deadline
            if is_over or abandoned.wait(pause):
                if isinstance(error, OSError) and error.errno and error.filename is None:
                    error.filename = os.fspath(path)
                setattr(error, _GIVEN_UP, True)
                raise
            pause = min(2 * pause, _LONGEST_PAUSE, max(deadline - time.monotonic(), _FIRST_PAUSE))
