"""Keeps a loader's workers alive through a signal to the process group, until their parent ends.

A scheduler's SIGTERM and a terminal's Ctrl-C reach the workers too. If they died of it, torch would
raise in the middle of the step, and there would be no whole iteration to save.
"""

import atexit
import functools
import importlib
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch.utils.data import DataLoader

SIGNALS = (signal.SIGINT, signal.SIGTERM)

_started: ContextVar["weakref.WeakSet[Any] | None"] = ContextVar("started", default=None)


@contextmanager
def protect_workers() -> Iterator[None]:
    """Within the block, the workers that `start_pass` starts ignore SIGINT and SIGTERM."""
    started: weakref.WeakSet[Any] = weakref.WeakSet()
    token = _started.set(started)
    try:
        yield
    except BaseException:
        _shut_down(started)  # The traceback holds on to their iterators.
        raise
    finally:
        _started.reset(token)


def start_pass(data: Iterable[Any]) -> Iterator[Any]:
    """`iter(data)`."""
    started = _started.get()
    if started is None or not isinstance(data, DataLoader) or not data.num_workers:
        return iter(data)
    with ExitStack() as undo:
        undo.callback(setattr, data, "worker_init_fn", data.worker_init_fn)
        data.worker_init_fn = functools.partial(_ignore_signals, data.worker_init_fn)
        if os.name == "posix":
            method = (data.multiprocessing_context or multiprocessing).get_start_method()
            undo.enter_context(_signals_blocked(method))
        others = multiprocessing.active_children()
        try:
            batches: Any = iter(data)
            _terminate_by_kill(others)
        except BaseException:  # The sampler's, or that of a signal which another thread took.
            _terminate_by_kill(others)
            raise
        if hasattr(batches, "_shutdown_workers"):
            _left_at_exit(os.getpid()).add(batches)
            if not batches._persistent_workers:
                started.add(batches)
        return batches  # type: ignore[no-any-return]


@contextmanager
def _signals_blocked(start_method: str | None) -> Iterator[None]:
    """Workers inherit the mask, which covers the time until they have set their handlers."""
    with ExitStack() as undo:
        if start_method != "fork":  # Starting the tracker would clear the mask.
            multiprocessing.resource_tracker.ensure_running()
        if start_method == "forkserver":
            module: Any = importlib.import_module("multiprocessing.forkserver")
            server = _own_fork_server(module, os.getpid())
            undo.callback(setattr, module, "connect_to_new_process", module.connect_to_new_process)
            module.connect_to_new_process = server.connect_to_new_process
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


@functools.cache
def _own_fork_server(module: Any, process: int) -> Any:
    """It keeps the mask and passes it on, which Python's own must not do to the script's pools."""
    server = module.ForkServer()
    server.set_forkserver_preload(module._forkserver._preload_modules)
    return server


def _ignore_signals(init: Callable[[int], object] | None, worker: int) -> None:
    """A `worker_init_fn`, once it is given the user's."""
    for number in SIGNALS:
        # Not SIG_IGN, which the programs that a dataset starts would inherit.
        signal.signal(number, lambda number, frame: None)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    threading.Thread(target=_follow_parent, daemon=True).start()
    if init is not None:
        init(worker)


def _follow_parent() -> None:
    """Exit with the parent. An orphan with queued batches would wait for a reader for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(0)


def _terminate_by_kill(others: Iterable[Any]) -> None:
    """Make `terminate` kill each child but these, since workers now ignore SIGTERM.

    torch calls it on a stuck worker, and Python on any that is left at exit, before it waits.
    """
    workers: set[Any] = set(multiprocessing.active_children()).difference(others)
    for process in (worker._popen for worker in workers):
        process.terminate = functools.partial(type(process).kill, weakref.proxy(process))


@functools.cache
def _left_at_exit(process: int) -> "weakref.WeakSet[Any]":
    """Iterators to shut down in good order. torch would report their killed workers."""
    iterators: weakref.WeakSet[Any] = weakref.WeakSet()
    # The first runs before torch's own exit hook, the second in a process that runs no hooks.
    atexit.register(_shut_down, iterators)
    multiprocessing.util.Finalize(None, _shut_down, (iterators,), exitpriority=20)
    return iterators


def _shut_down(iterators: Iterable[Any]) -> None:
    for batches in list(iterators):
        if set(batches._workers) & set(multiprocessing.active_children()):  # Not in a fork.
            batches._shutdown_workers()
