"""One update of the weights: backward, and then unscale, clip and step."""

from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from stoker.distributed.fsdp import is_sharded
from stoker.engine import accepts, signature_of


class Update:
    def __init__(
        self, optimizer: Optimizer, scaler: GradScaler | None, max_norm: float | None
    ) -> None:
        signature = signature_of(optimizer.step)
        if signature and not accepts(signature, (), {}):
            raise TypeError(
                f"the optimizer is a {type(optimizer).__name__}, whose step takes {signature}. A "
                "ready-made trainer passes it nothing: write Engine(step), and call it there."
            )
        self.scaler = scaler
        self._optimizer, self._max_norm = optimizer, max_norm

    def begin(self) -> None:
        self._optimizer.zero_grad()

    def backward(self, loss: Tensor) -> None:
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        scaled.backward()  # type: ignore[no-untyped-call]

    def parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def apply(self) -> Tensor | None:
        """Returns the norm of the gradients before clipping, if it clips."""
        norm = None
        if self._max_norm is not None:
            if self.scaler is not None:
                self.scaler.unscale_(self._optimizer)
            norm = clip_grad_norm_(self.parameters(), self._max_norm)
        if self.scaler is None:
            self._optimizer.step()
        else:
            self.scaler.step(self._optimizer)
            self.scaler.update()
        return norm

    def apply_and_tell(self) -> tuple[bool, Tensor | None]:
        """Whether the optimizer has stepped, and the norm. With a scaler it waits for that."""
        scale = self.scaler and self.scaler.get_scale()
        norm: Any = self.apply()
        is_skipped = self.scaler is not None and self.scaler.get_scale() < (scale or 0)
        return not is_skipped, norm.full_tensor() if is_sharded(norm) else norm

    def initialize_scaler(self, device: torch.device) -> None:
        """A scaler that was just loaded refuses to step until it has scaled something."""
        if self.scaler is not None:
            self.scaler.scale(torch.zeros((), device=device))
