"""How time grows with the number of rows, and memory with the length of a window."""

import tempfile
import tracemalloc

from benchmarks.overhead import BATCHES, two_tensors
from stoker import Engine, Events
from stoker.extensions import LogReport


def row_per_iteration(log_name):
    def contender(iterations, out):
        engine = Engine(two_tensors, out=out)
        engine.extend(LogReport(trigger=(1, "iteration"), log_name=log_name))
        return lambda: engine.run(BATCHES, max_iters=iterations)

    return contender


def bytes_in_use(at_iterations):
    """Python's traced memory at each of these iterations of one window."""
    sizes = []
    with tempfile.TemporaryDirectory() as out:
        engine = Engine(two_tensors, out=out)
        engine.extend(LogReport())
        engine.add_event_handler(
            Events.ITERATION_COMPLETED(once=at_iterations),
            lambda: sizes.append(tracemalloc.get_traced_memory()[0]),
        )
        tracemalloc.start()
        try:
            engine.run(BATCHES, epoch_length=max(at_iterations))
        finally:
            tracemalloc.stop()
    return sizes
