"""What the two ready-made trainers share: backward, and then unscale, clip and step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from stoker.arguments import positive_or_none
from stoker.engine import Engine, Extension, accepts, signature_of


class BaseUpdater(Extension):
    """A step calls its subclass. It is an extension so that the gradient scaler is saved."""

    trigger = None

    def __init__(self, optimizer: Optimizer, scaler: GradScaler | None, max_norm: object) -> None:
        if (signature := signature_of(optimizer.step)) and not accepts(signature, (), {}):
            raise TypeError(
                f"{type(optimizer).__name__}.step takes {signature}, but a ready-made trainer "
                "passes it nothing. Write Engine(step), and step the optimizer there."
            )
        self._optimizer, self._scaler = optimizer, scaler
        self._max_norm = positive_or_none("clip_grad_norm", max_norm)

    def attach(self, engine: Engine) -> None:
        if self._scaler is not None:
            engine.state.scaler = self._scaler

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": {} if self._scaler is None else self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._scaler is not None and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _backward(self, loss: Tensor) -> None:
        scaled = loss if self._scaler is None else self._scaler.scale(loss)
        scaled.backward()  # type: ignore[no-untyped-call]

    def _update(self) -> Any:
        """Returns the norm of the gradients before clipping, if it clips."""
        norm = None
        if self._max_norm is not None:
            if self._scaler is not None:
                self._scaler.unscale_(self._optimizer)
            norm = clip_grad_norm_(self._parameters(), self._max_norm)
        if self._scaler is None:
            self._optimizer.step()
        else:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        return norm
