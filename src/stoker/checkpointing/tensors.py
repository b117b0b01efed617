"""Takes the large tensors out of a state as blocks of bytes, and puts them back."""

import functools
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from stoker.checkpointing import mapped
from stoker.checkpointing.checksum import is_dense
from stoker.checkpointing.serialization import like, map_tagged, map_tensors
from stoker.storage.blocks import Block, read_block
from stoker.storage.retries import retry

TENSOR = "stoker:tensor"

_LEAST_BYTES = 2**13
_PLAIN = (Tensor, torch.nn.Parameter)

Place = tuple[Path, int, int]
"""The file that has a block, its offset there, and its size."""


def take_out(state: Any) -> tuple[Any, list[Block]]:
    """The state with a placeholder for each large tensor, and their blocks."""
    blocks: list[Block] = []
    seen: dict[Any, Any] = {}  # Tied weights stay one tensor.

    def take(tensor: Tensor) -> Any:
        if type(tensor) not in _PLAIN or not is_dense(tensor):  # Sparse or quantized, say.
            if tensor.numel() * tensor.element_size() < _LEAST_BYTES:
                return tensor
            blocks.append(Block.of(lambda: to_bytes(tensor)))
            return (TENSOR, blocks[-1].checksum, len(blocks), None, False, False)
        form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
        key = (tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), form)
        if (room := tensor.untyped_storage().nbytes()) < _LEAST_BYTES:
            return tensor
        if tensor.nbytes < _LEAST_BYTES:  # torch would save all that it is a view of.
            return like(tensor, seen.setdefault(key, tensor.detach().clone()))
        if room < tensor.nbytes:  # It is expanded.
            return tensor
        if key not in seen:
            blocks.append(Block.of(lambda: _bytes_of(tensor)))
            layout = (tensor.dtype, tuple(tensor.shape), _order(tensor))
            seen[key] = (TENSOR, blocks[-1].checksum, len(blocks), layout)
        return (*seen[key], tensor.requires_grad, isinstance(tensor, torch.nn.Parameter))

    return map_tensors(state, take), blocks


def put_back(state: Any, find: Callable[[str], Place], is_mapped: bool) -> Any:
    """Undoes `take_out`. Copy whatever is kept of mapped tensors, since their files are deleted."""
    storage_of = functools.cache(_map)
    made: dict[int, Tensor] = {}

    def make(checksum: str, number: int, layout: Any, needs_grad: bool, is_parameter: bool) -> Any:
        path, offset, size = find(checksum)
        if layout is None:
            return load(io.BytesIO(read_block(path, offset, size)), path)
        if number not in made:
            dtype, shape, order = layout
            storage = mapped.mark(storage_of(path)[offset : offset + size], "cpu")
            flat = torch.empty(0, dtype=dtype, device="cpu").set_(storage)
            places = [order.index(axis) for axis in range(len(order))]
            tensor = flat.view([shape[axis] for axis in order]).permute(places)
            made[number] = tensor if is_mapped else mapped.clone(tensor)
        tensor = made[number].detach().requires_grad_(needs_grad)
        return torch.nn.Parameter(tensor, needs_grad) if is_parameter else tensor

    return map_tagged(state, TENSOR, make)


def to_bytes(state: Any) -> memoryview:
    torch.save(state, file := io.BytesIO())
    return memoryview(file.getvalue())


def save(state: Any, file: BinaryIO) -> None:
    """`torch.save`, whose own error for a failed write hides the cause."""
    guarded = _Guarded(file)
    try:
        torch.save(state, guarded)  # type: ignore[arg-type]
    finally:
        if guarded.error is not None:
            raise guarded.error


def load(source: Path | io.BytesIO, path: Path, is_mapped: bool = False) -> Any:
    """`torch.load`, which runs no code."""
    location = mapped.mark if is_mapped else "cpu"

    def attempt() -> Any:
        try:
            return torch.load(source, location, weights_only=True, mmap=is_mapped)
        except SystemError as error:  # torch's reader may go on after a read that has failed.
            raise (error.__cause__ or error) from None

    try:
        return retry(attempt, path)
    except pickle.UnpicklingError as error:
        raise RuntimeError(
            f"{path} holds something that cannot be loaded without running code. If the script "
            "that wrote it called torch.serialization.add_safe_globals, do the same here."
        ) from error


class _Guarded:
    """A file that keeps its first error, which can abort the process if torch's writer gets it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        try:
            if self.error is None:
                self._file.write(data)
        except BaseException as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def _bytes_of(tensor: Tensor) -> memoryview:
    values = tensor.detach().permute(_order(tensor)).cpu().resolve_conj().resolve_neg()
    return values.contiguous().view(-1).view(torch.uint8).numpy().data


def _order(tensor: Tensor) -> list[int]:
    """Its axes as they lie in memory, so that one with channels last is not copied."""
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def _map(path: Path) -> Any:
    """Not with `mmap`, which would keep a descriptor open for each file."""

    def attempt() -> Any:
        return torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)

    try:
        return retry(attempt, path)
    except RuntimeError:  # torch's word for any fault. A second try finds a lasting one's cause.
        return retry(attempt, path)
