"""Writes checkpoints, in the loop's thread or beside it."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.checkpointing import run_files
from stoker.checkpointing.saving import Contents, Saver
from stoker.checkpointing.serialization import like, map_tensors
from stoker.distributed.coordinator import Coordinator


class Writer:
    """One write at a time. `wait` raises what went wrong with one in the background."""

    def __init__(self, saver: Saver, background: bool) -> None:
        self._saver, self._background = saver, background
        self._buffers = _Buffers()
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None
        self.committed: list[Path] = []
        """Checkpoints that are whole. The caller takes them out."""
        self.last_whole: str | None = None

    def write(
        self, contents: Contents, coordinator: Coordinator, on_end: Callable[[], object] | None
    ) -> str:
        """Returns the checkpoint's name. It may go to a thread only with `on_end` to call then."""
        self.wait()
        folder, iteration = self._saver.store.folder, contents.summary["iteration"]
        name = coordinator.run_on_all(
            "a checkpoint's name",
            lambda: "" if coordinator.rank else self._saver.next_name(iteration),
        )[0]
        if on_end is None or not self._background:
            self._write(name, contents, coordinator)
            return name
        held = run_files.hold(contents.run_files, folder) if contents.run_files else {}
        copy = Contents(*self._buffers.copy([contents.summary, contents.parts]))
        copy, for_thread = copy._replace(run_files=held), coordinator.for_thread()

        def work() -> None:
            try:
                self._write(name, copy, for_thread)
            except BaseException as error:
                self.error = error
            if held:
                run_files.release(folder)
            on_end()

        self._thread = threading.Thread(target=work, name="stoker-checkpoint")
        self._thread.start()
        return name

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self.error, self._thread = self.error, None, None
        if error is not None:
            raise error

    def close(self, abandon: bool) -> None:
        """Wait for the write or give it up, and free the buffers."""
        self._buffers = _Buffers()
        if abandon and self._thread is not None:
            self._saver.store.abandoned.set()
            self._thread.join()
            self.error = None
        self.wait()

    def _write(self, name: str, contents: Contents, coordinator: Coordinator) -> None:
        self._saver.add(name, contents, coordinator)
        self.last_whole = name
        self.committed.append(self._saver.store.folder / name)
        if coordinator.rank == 0:
            self._saver.prune()


class _Buffers:
    """Host memory for a copy of the state. Reused, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._used: dict[Any, list[Tensor]] = {}

    def copy(self, state: Any) -> Any:
        spare, self._used = self._used, {}
        copies: dict[Any, Tensor] = {}
        devices: set[torch.device] = set()

        def copy_one(original: Tensor) -> Tensor:
            tensor = original.detach()
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
                return like(original, tensor.to("cpu", copy=True))
            form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
            identity = (tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), form)
            if identity not in copies:  # Tied weights stay one tensor.
                buffer = spare[form].pop() if spare.get(form) else _buffer_for(tensor)
                self._used.setdefault(form, []).append(buffer)
                copies[identity] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                devices.add(tensor.device)
            return like(original, copies[identity])

        with torch.inference_mode(False):
            result = map_tensors(state, copy_one)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return result


def _buffer_for(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
