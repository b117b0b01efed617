"""Checksums of values in memory."""

import io
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_MOST_VALUES, _MOST_ITEMS, _MOST_PARTS = 4096, 64, 256
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def sampled_checksum(batch: Any) -> int:
    """Reads only a sample of large values. That is enough to warn, never to skip a save."""
    digest, parts = xxhash.xxh3_64(), [batch]
    for value in itertools.islice(parts, _MOST_PARTS):
        if isinstance(value, torch.Tensor):
            if is_dense(value):
                sample = _sample(value.detach().reshape(-1))
                packed = torch.empty(sample.shape, dtype=value.dtype, device="cpu").copy_(sample)
                digest.update(repr(value.shape).encode())
                digest.update(packed.view(torch.uint8).numpy().data)
        elif isinstance(value, str | bytes | int | float):
            digest.update(ascii(value).encode())
        elif hasattr(type(value), "__array_interface__"):  # An array, or a picture.
            array = np.asarray(value)
            digest.update(b"" if array.dtype.hasobject else _sample(array.reshape(-1)).tobytes())
        else:
            parts += itertools.islice(_parts_of(value), _MOST_ITEMS)
    return digest.intdigest()


def full_checksum(state: Any) -> int:
    """Of every byte, key and shape in an encoded state."""
    if isinstance(state, dict):
        state = list(state.items())
    if isinstance(state, list | tuple):
        return xxhash.xxh3_64_intdigest(repr(list(map(full_checksum, state))).encode())
    if not isinstance(state, torch.Tensor):
        return xxhash.xxh3_64_intdigest(ascii(state).encode())
    digest = xxhash.xxh3_64(repr((state.dtype, state.shape)).encode())
    if is_dense(state):
        flat = state.detach().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
        digest.update(flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data)
    else:  # Sparse or quantized, say.
        torch.save(state, file := io.BytesIO())
        digest.update(file.getvalue())
    return digest.intdigest()


def is_dense(value: object) -> bool:
    """Whether it is a tensor whose bytes can simply be read."""
    if not isinstance(value, torch.Tensor) or type(value).__torch_dispatch__ is not _NO_DISPATCH:
        return False
    is_special = value.is_nested or value.is_quantized or value.is_meta
    return value.layout == torch.strided and not is_special and value.numel() > 0


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if callable(value):
        return ()
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [getattr(value, name, None) for name in names]


def _sample(flat: Any) -> Any:
    return flat[:: (len(flat) // _MOST_VALUES) | 1]  # Odd, or it would pick whole columns.
