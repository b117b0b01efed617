"""The random streams that training draws from."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def preserved_streams(generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Put the global streams of torch, NumPy and `random` back afterwards, and these generators."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        for generator in (torch.default_generator, *generators):
            restore.callback(generator.set_state, generator.get_state())
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is not None:
            backend = torch.get_device_module(accelerator)
            # Asking an unused device for its state would start it up. MPS has no such stage.
            if getattr(backend, "is_initialized", backend.is_available)():
                for index in range(backend.device_count()):
                    restore.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        yield
