"""Reads and sets RNG state: that of the global generators, and that of a user's own."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def generator_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def host_rng_state() -> dict[str, Any]:
    """The RNG states of torch's CPU generator, NumPy and `random`."""
    return {
        "torch": torch.default_generator.get_state(),
        "numpy": np.random.get_state(legacy=False),
        "random": random.getstate(),
    }


def set_host_rng_state(states: Mapping[str, Any]) -> None:
    torch.default_generator.set_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["random"])


def global_rng_state() -> dict[str, Any]:
    """`host_rng_state`, and those of the accelerators under names such as "cuda:0"."""
    states = host_rng_state()
    version, words, gauss = states["random"]
    states["random"] = (version, np.array(words, np.uint32), gauss)  # Far quicker to save.
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None:
        backend = torch.get_device_module(accelerator)
        # Asking an unused device for its state would start it up. MPS has no such stage.
        if getattr(backend, "is_initialized", backend.is_available)():
            for index in range(backend.device_count()):
                states[f"{accelerator.type}:{index}"] = backend.get_rng_state(index)
    return states


def set_global_rng_state(states: Mapping[str, Any]) -> None:
    """Skips the states of devices that this machine lacks."""
    version, words, gauss = states["random"]
    set_host_rng_state({**states, "random": (version, tuple(words.tolist()), gauss)})
    for name, state in states.items():
        if ":" in name and has_device(device := torch.device(name)):
            backend = torch.get_device_module(device)
            # Setting it, even to what it is, makes cuDNN seed its RNNs' dropout anew.
            if not torch.equal(backend.get_rng_state(device.index), state):
                backend.set_rng_state(state, device.index)


def has_device(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        accelerator is not None
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    )


@contextmanager
def fork_rng(generators: Iterable[Generator] = ()) -> Iterator[None]:
    """Restore the global RNG state, and that of these generators, when the block ends."""
    states = global_rng_state()
    own = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        set_global_rng_state(states)
        for generator, state in own:
            set_generator_state(generator, state)
