"""Saves and loads sharded tensors, such as FSDP2's, with `torch.distributed.checkpoint`."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.checkpointing.serialization import SHARDED, map_tagged, map_tensors
from stoker.distributed.fsdp import is_sharded

FOLDER = "sharded"

_PLANS = "torch.distributed.checkpoint.metadata"
_TRUSTED = {
    *((_PLANS, name) for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *((_PLANS, f"{kind}StorageMetadata") for kind in ("Tensor", "Chunk")),
    (_PLANS, "_MEM_FORMAT_ENCODING"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
}


def take_out(state: Any, parameters: Mapping[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The state with a placeholder for each sharded tensor, and those tensors by key.

    The placeholder names a parameter that is sharded alike, whose sharding a resume copies.
    """
    models = {_sharding(p): name for name, p in parameters.items() if is_sharded(p)}
    tensors: dict[str, Tensor] = {}

    def note(tensor: Tensor) -> Any:
        if not is_sharded(tensor):
            return tensor
        key = str(len(tensors))
        tensors[key] = tensor.detach()
        return (SHARDED, key, tuple(tensor.shape), tensor.dtype, models.get(_sharding(tensor)))

    return map_tensors(state, note), tensors


def write(folder: Path, tensors: dict[str, Tensor], group: Any) -> None:
    from torch.distributed import checkpoint

    _hide_warnings()
    writer = checkpoint.FileSystemWriter(folder / FOLDER)
    try:
        checkpoint.save(tensors, storage_writer=writer, process_group=group, no_dist=not group)
    except checkpoint.CheckpointException as error:  # It is no Exception.
        cause = next(iter(error.failures.values()))[0]
        raise cause from None


def put_back(state: Any, folder: Path, parameters: Mapping[str, Tensor]) -> Any:
    """Undoes `take_out`. Each rank reads its shard, or all if there is no sharded parameter."""
    if not (folder / FOLDER).exists():
        return state
    from torch.distributed import checkpoint

    tensors: dict[str, Tensor] = {}

    def make(key: str, shape: tuple[int, ...], dtype: torch.dtype, model: str) -> Tensor:
        parameter = parameters.get(model)
        if parameter is not None and is_sharded(parameter) and parameter.shape == shape:
            tensors[key] = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        else:
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
        return tensors[key]

    class Reader(checkpoint.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with open(folder / FOLDER / ".metadata", "rb") as file:
                return _Unpickler(file).load()

    state = map_tagged(state, SHARDED, make)
    if tensors:
        _hide_warnings()
        try:
            checkpoint.load(tensors, storage_reader=Reader(folder / FOLDER), no_dist=True)
        except checkpoint.CheckpointException as error:
            raise RuntimeError(f"{folder / FOLDER} cannot be loaded: {error}") from None
    return state


def shard_like(value: Any, target: Any) -> Any:
    """Shard a full tensor as the target is sharded. Anything else is returned as it is."""
    if isinstance(value, Tensor) and is_sharded(target) and not is_sharded(value):
        from torch.distributed.tensor import distribute_tensor

        if value.shape == target.shape:
            mesh, placements = target.device_mesh, target.placements
            return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
    return value


def _hide_warnings() -> None:
    """Hide warnings that users cannot act on. `catch_warnings` is not safe in a thread."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage is deprecated")


def _sharding(tensor: Any) -> Any:
    return tensor.shape, tensor.placements, tensor.device_mesh


class _Unpickler(pickle.Unpickler):
    """Loads torch's index of the shards, which is a pickle, without running arbitrary code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module, name) not in _TRUSTED:
            raise pickle.UnpicklingError(f"its index would run {module}.{name}")
        return super().find_class(module, name)
