"""Turns DDP's and FSDP2's syncing of gradients and buffers on and off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from stoker.distributed import ddp, fsdp, world_size


class Replicas:
    """The DDP wrappers and FSDP2 modules anywhere in a model. There may be none."""

    def __init__(self, model: Module, finds_outer: bool = False) -> None:
        """With `finds_outer`, the model may also be the module inside a DDP wrapper."""
        self._model = model
        self.wrappers = ddp.wrappers_in([model])
        self.sharded = fsdp.sharded_modules([model])
        if finds_outer and not self and world_size() > 1:
            self.wrappers = list(ddp.wrappers_around(dict(model.named_parameters())).values())

    def __bool__(self) -> bool:
        return bool(self.wrappers or self.sharded)

    @contextmanager
    def without_gradient_sync(self) -> Iterator[None]:
        """Encloses a forward and a backward pass."""
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.no_sync())
            for module in self.sharded:
                module.set_requires_gradient_sync(False, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield

    @contextmanager
    def without_buffer_sync(self) -> Iterator[None]:
        """Encloses a forward pass without gradients, in which DDP then sends nothing."""
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                was = wrapper.require_forward_param_sync
                stack.callback(setattr, wrapper, "require_forward_param_sync", was)
            self._set_buffer_sync(False)
            yield

    def mark_loaded_gradients(self) -> None:
        """Leave DDP as the passes that made the loaded gradients had left it."""
        self._set_buffer_sync(False)
        for wrapper in self.wrappers:
            if wrapper.find_unused_parameters and not wrapper.static_graph:
                # It syncs only those that it has seen a backward pass reach.
                used = [p for p in wrapper.parameters() if p.requires_grad and p.grad is not None]
                torch.autograd.backward(used, [torch.zeros_like(p.grad) for p in used])

    def mean(self, number: float) -> Tensor:
        """The mean over the ranks. It stays on the device, so that nothing waits for it."""
        group = self.wrappers[0].process_group if self.wrappers else None
        total = torch.full((), number, dtype=torch.float64, device=self._device())
        if ddp.is_in_uneven_join():  # A rank that has joined takes part only in DDP's collectives.
            return total
        dist.all_reduce(total, group=group)
        return total / dist.get_world_size(group)

    def sync_gradients(self) -> None:
        """Reduce the gradients now, because the last backward pass ran with the sync off."""
        if self.wrappers and ddp.is_in_uneven_join():
            raise ValueError(
                "the data ended inside a group of accumulated batches, whose gradients cannot be "
                "synced inside join(). Give the data a length, or pass epoch_length= to run()."
            )
        for wrapper in self.wrappers:
            _average_gradients(wrapper)
        self._set_buffer_sync(True)
        fsdp.reduce_held_gradients(self.sharded)

    def _set_buffer_sync(self, is_due: bool) -> None:
        """Whether DDP's next forward pass begins by taking over rank 0's buffers."""
        for wrapper in self.wrappers:
            wrapper.require_forward_param_sync = is_due

    def _device(self) -> torch.device:
        if self.wrappers:
            return next(self.wrappers[0].parameters()).device  # type: ignore[no-any-return]
        # Parameters that are offloaded to the CPU still have their mesh.
        meshes = (p.device_mesh for p in self._model.parameters() if hasattr(p, "device_mesh"))
        mesh = next(meshes, None)
        return torch.device(mesh.device_type) if mesh else next(self._model.parameters()).device


def _average_gradients(wrapper: Any) -> None:
    group, ignored = wrapper.process_group, wrapper.parameters_to_ignore
    named = wrapper.module.named_parameters()
    parameters = [p for name, p in named if p.requires_grad and name not in ignored]
    # As in DDP, a parameter that no rank has used keeps None, so that the optimizer skips it.
    users = torch.tensor([int(p.grad is not None) for p in parameters], device=parameters[0].device)
    dist.all_reduce(users, group=group)
    for parameter, count in zip(parameters, users.tolist(), strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad.div_(dist.get_world_size(group)), group=group)


def refuse_first_fsdp(model: Module) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise TypeError(
            "the model is wrapped in FullyShardedDataParallel, whose shards would each be clipped "
            "and weighted by themselves. Use torch.distributed.fsdp.fully_shard."
        )
