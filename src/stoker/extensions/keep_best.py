"""Keeps the weights of the best moment of a run."""

import os
from collections import OrderedDict
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from stoker.engine.engine import Engine
from stoker.engine.triggers import Trigger
from stoker.events import Events
from stoker.extensions.arguments import check_model
from stoker.extensions.monitor import Monitor


class KeepBest(Monitor):
    """Writes the model's `state_dict` to `out/filename` whenever the key reaches a new best.

    The file is replaced atomically. Its tensors are on the CPU, under the names of the bare model,
    also if it is compiled or in DDP. `best` is the value that they reached::

        trainer.extend(KeepBest(model, maximize="val/accuracy"))
        trainer.run(loader, max_epochs=30)
        model.load_state_dict(torch.load(trainer.out / "best.pt"))
    """

    def __init__(
        self,
        model: Module,
        *,
        minimize: str | None = None,
        maximize: str | None = None,
        filename: str | os.PathLike[str] = "best.pt",
        trigger: Trigger | None = None,
    ) -> None:
        super().__init__(minimize, maximize, trigger)
        check_model(self, model)
        self._model, self._filename = model, filename

    def attach(self, engine: Engine) -> None:
        engine.files.claim(self._filename, self)
        super().attach(engine)
        engine.add_event_handler(Events.STARTED, self._take_over_file)

    def _take_over_file(self, engine: Engine) -> None:
        if self.best is None:
            engine.files.set_aside(self._filename)
        else:
            engine.files.keep(self._filename)

    def _respond(self, improved: bool, engine: Engine | None) -> None:
        if improved and engine:
            with engine.files.write(self._filename) as file:
                torch.save(plain_state_dict(self._model), file)


def plain_state_dict(model: Module) -> dict[str, Any]:
    """The state on the CPU, named as if no part of the model were wrapped."""
    inner_paths = []
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, DataParallel | DistributedDataParallel):
            inner_paths.append([*filter(None, path.split(".")), "module"])
        elif "_orig_mod" in module._modules:  # What torch.compile returns.
            inner_paths.append([*filter(None, path.split(".")), "_orig_mod"])

    def bare(name: str) -> str:
        parts = name.split(".")
        return ".".join(part for i, part in enumerate(parts) if parts[: i + 1] not in inner_paths)

    state = model.state_dict()
    plain: Any = OrderedDict(
        (bare(name), value.cpu() if isinstance(value, torch.Tensor) else value)
        for name, value in state.items()
    )
    # The versions of the layers, which load_state_dict reads.
    plain._metadata = {bare(name): v for name, v in getattr(state, "_metadata", {}).items()}
    return plain  # type: ignore[no-any-return]
