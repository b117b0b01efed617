"""Saves and loads sharded tensors, such as FSDP2's. Each rank writes its own shards."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.checkpointing.mapped import copy_into
from stoker.checkpointing.serialization import SHARDED, map_tagged, map_tensors
from stoker.distributed.fsdp import is_sharded

Shards = dict[str, list[dict[str, Any]]]
"""For each key, the `offsets`, `shape` and `values` of the pieces that one rank has."""


def take_out(state: Any, parameters: Mapping[str, Any]) -> tuple[Any, Shards]:
    """The state with a placeholder for each sharded tensor, and this rank's pieces of those.

    The placeholder names a parameter that is sharded alike, whose sharding a resume copies.
    """
    models = {_sharding(p): name for name, p in parameters.items() if is_sharded(p)}
    shards: Shards = {}

    def note(tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        key, places = str(len(shards)), tensor.device_mesh.get_coordinate() or ()
        is_copy = any(
            p.is_replicate() and at for p, at in zip(tensor.placements, places, strict=False)
        )
        shards[key] = [
            {"offsets": offsets, "shape": list(values.shape), "values": values}
            for offsets, values in ([] if is_copy else _pieces(tensor))
        ]
        return (SHARDED, key, tuple(tensor.shape), tensor.dtype, models.get(_sharding(tensor)))

    return map_tensors(state, note), shards


def make_empty(state: Any, parameters: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """Undoes `take_out`, with tensors that are yet to be filled.

    Each has this rank's shard, or is whole if there is no sharded parameter.
    """
    tensors: dict[str, Tensor] = {}

    def make(key: str, shape: tuple[int, ...], dtype: torch.dtype, model: str) -> Tensor:
        parameter = parameters.get(model)
        if parameter is not None and is_sharded(parameter) and parameter.shape == shape:
            tensors[key] = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        else:
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
        return tensors[key]

    return map_tagged(state, SHARDED, make), tensors


def fill(
    tensors: Mapping[str, Tensor], saved: Iterable[tuple[Shards, Callable[[Any], Any]]]
) -> None:
    """`saved` gives each rank's shards, and what reads their values. It is read only as needed."""
    targets = [(key, *piece) for key, tensor in tensors.items() for piece in _pieces(tensor)]
    missing = sum(values.numel() for _, _, values in targets)
    for shards, read in saved:
        for key, offsets, values in targets:
            for piece in shards.get(key, ()):
                boxes = zip(offsets, values.shape, piece["offsets"], piece["shape"], strict=True)
                spans = [(max(a, b), min(a + m, b + n), a, b) for a, m, b, n in boxes]
                if count := math.prod(max(stop - start, 0) for start, stop, _, _ in spans):
                    here = tuple(slice(start - a, stop - a) for start, stop, a, _ in spans)
                    there = tuple(slice(start - b, stop - b) for start, stop, _, b in spans)
                    copy_into(values[here], read(piece["values"])[there])
                    missing -= count
        if not missing:
            return
    raise RuntimeError("the checkpoint's shards do not add up to its sharded tensors.")


def shard_like(value: Any, target: Any) -> Any:
    """Shard a full tensor as the target is sharded. Anything else is returned as it is."""
    if isinstance(value, Tensor) and is_sharded(target) and not is_sharded(value):
        from torch.distributed.tensor import distribute_tensor

        if value.shape == target.shape:
            mesh, placements = target.device_mesh, target.placements
            return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
    return value


def _pieces(tensor: Any) -> list[tuple[list[int], Tensor]]:
    """What this rank has of it, with the offsets. The methods are those that torch saves with."""
    if not is_sharded(tensor):
        return [([0] * tensor.ndim, tensor)]
    (chunk,) = tensor.__create_chunk_list__()
    values = tensor.detach().to_local()
    return [(list(chunk.offsets), values)] if values.numel() else []


def _sharding(tensor: Any) -> Any:
    return tensor.shape, tensor.placements, tensor.device_mesh
