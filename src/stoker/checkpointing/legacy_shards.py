"""Loads the sharded tensors of format 1, which `torch.distributed.checkpoint` has written."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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


def load(folder: Path, tensors: dict[str, Tensor]) -> None:
    from torch.distributed import checkpoint

    class Reader(checkpoint.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return index

    # Users cannot act on these.
    warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage is deprecated")
    try:
        with open(folder / FOLDER / ".metadata", "rb") as file:  # torch 2.11 would hide an error.
            index = _Unpickler(file).load()
        checkpoint.load(tensors, storage_reader=Reader(folder / FOLDER), no_dist=True)
    except pickle.UnpicklingError as error:
        raise RuntimeError(f"{folder / FOLDER} cannot be loaded: {error}") from None
    except checkpoint.CheckpointException as error:  # It is no Exception.
        cause, _ = error.failures[0]  # Its own text is a whole traceback.
        raise RuntimeError(f"{folder / FOLDER} cannot be loaded: {cause}") from None


class _Unpickler(pickle.Unpickler):
    """Loads torch's index of the shards, which is a pickle, without running arbitrary code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module, name) not in _TRUSTED:
            raise pickle.UnpicklingError(f"its index would run {module}.{name}")
        return super().find_class(module, name)
