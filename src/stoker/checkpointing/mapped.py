"""Copies tensors out of a file that is mapped into memory, without keeping the file's pages.

So a resume needs no more memory than the objects that it fills.
"""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor

_MARK = "is_mapped_checkpoint"
_CHUNK_BYTES = 2**24


def mark(storage: Any, location: str) -> Any:
    """As the `map_location` of `torch.load(mmap=True)`. It leaves all on the CPU."""
    setattr(storage, _MARK, True)
    return storage


def release(tensor: Any) -> None:
    """Give back the pages that reading it has brought in. Reading it again brings them back."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return
    storage = tensor.untyped_storage()
    if getattr(storage, _MARK, False) and hasattr(mmap, "MADV_DONTNEED"):
        skipped = -storage.data_ptr() % mmap.PAGESIZE  # Whole pages only.
        length = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            start = ctypes.c_void_p(storage.data_ptr() + skipped)
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """In place, so that whatever holds the target, such as a CUDA graph, sees the values."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        is_plain = all(type(t) in (Tensor, torch.nn.Parameter) for t in (target, source))
        if is_plain and source.layout == torch.strided and source.nbytes > _CHUNK_BYTES:
            rows = max(1, _CHUNK_BYTES * len(source) // source.nbytes)
            for start in range(0, len(source), rows):
                target.detach()[start : start + rows].copy_(source[start : start + rows])
                release(source)
        else:
            target.detach().copy_(source)
            release(source)
    return target


def clone(source: Tensor) -> Tensor:
    source = source.detach()
    if type(source) is not Tensor or source.layout != torch.strided or source.is_quantized:
        return source.clone()
    return copy_into(torch.empty_like(source), source) if source.nbytes > 4096 else source.clone()
