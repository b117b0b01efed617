"""Keeps the weights of the best moment of a run."""

import functools
import os

import torch
from torch.nn import Module

from stoker.arguments import check_model
from stoker.checkpointing.modules import bare_state
from stoker.checkpointing.tensors import save
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Engine, Trigger
from stoker.events import Events
from stoker.extensions.monitor import Monitor


class KeepBest(Monitor):
    """Writes the model's `state_dict` to `out/filename` whenever the key reaches a new best.

    The file is replaced atomically. Its tensors are on the CPU, under the names of the bare model,
    also if it is compiled or in DDP. `best` is the value that they reached::

        trainer.extend(KeepBest(model, maximize="val/accuracy"))
        trainer.run(loader, max_epochs=30)
        model.load_state_dict(torch.load(trainer.out / "best.pt"))
    """

    modifies_objects = reports_any_key = False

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
        check_model(model)
        self._model, self._filename, self.owned_files = model, filename, [filename]

    def attach(self, engine: Engine) -> None:
        engine.files.claim(self._filename, self)
        super().attach(engine)
        engine.add_event_handler(Events.STARTED, self._take_over_file)

    def _take_over_file(self, engine: Engine) -> None:
        if self.best is None:
            engine.files.set_aside(self._filename)
        else:
            engine.files.keep(self._filename)

    def _after_look(self, improved: bool, engine: Engine | None) -> None:
        if improved and engine:
            state, is_writer = bare_state(self._model), engine.files.is_writer
            for name, value in state.items():
                whole = value.full_tensor() if is_sharded(value) else value  # On all ranks.
                if isinstance(whole, torch.Tensor) and is_writer:
                    state[name] = whole.cpu()
            if is_writer:
                engine.files.write_with(self._filename, functools.partial(save, state))
