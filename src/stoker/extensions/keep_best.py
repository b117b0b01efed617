"""Keeps the weights of the best moments of a run."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import torch
from torch import Tensor

from stoker.arguments import check_flags, check_functions, whole_number
from stoker.checkpointing import tensors
from stoker.checkpointing.modules import ModuleAdapter, bare_state
from stoker.checkpointing.run_files import files_under
from stoker.checkpointing.serialization import map_tensors
from stoker.checkpointing.sharded import shard_like
from stoker.distributed.fsdp import is_sharded, reshard, sharded_modules
from stoker.engine import EndEvents, Engine, Trigger, accepts, signature_of
from stoker.events import Events
from stoker.extensions.best_files import BestFiles, Check, Contents, read_contents
from stoker.extensions.evaluation import EvaluatedModel, ModelLike
from stoker.extensions.monitor import Monitor, explains_arguments
from stoker.messages import describe, warn
from stoker.rng import fork_rng
from stoker.storage import disk


class KeepBest(Monitor):
    """Writes the model into the run's folder whenever a key is among its `keep` best values.

    A file holds the whole `state_dict`, on the CPU, without the prefixes that `torch.compile` and
    DDP add. Each file appears atomically. Of equal values the earlier is better. The files belong
    to the checkpoint: after a resume they are as they were at that save.

    >>> import tempfile
    >>> best = KeepBest(torch.nn.Linear(1, 1), minimize="loss", keep=2, filename="at_{epoch}.pt")
    >>> with tempfile.TemporaryDirectory() as out:
    ...     trainer = Engine(lambda engine, batch: abs(engine.state.epoch - 3), out=out)
    ...     trainer.extend(best)
    ...     _ = trainer.run([0], max_epochs=5)
    >>> best.best, [path.name for path in best.paths]
    (0.0, ['at_3.pt', 'at_2.pt'])

    Args:
        model: One module, or an `EMA`, whose average is then written. It may stand in a list with
            an optimizer that has `train()` and `eval()`.
        minimize: The reported key that is better when lower. Give exactly one of the two.
        maximize: The reported key that is better when higher.
        filename: By default `best.pt`. The next best are `best-2.pt`, `best-3.pt` and so on,
            unless the name has `{epoch}` or `{iteration}`. Those are filled in, and no other
            brace is. A name that ends in `.safetensors` writes that format, with tied weights
            under each of their names, and needs `pip install safetensors`.
        keep: How many models to keep.
        restore: Whether to load the best weights at the run's end, on all ranks. For that, rank 0
            keeps a copy in the CPU's memory, which checkpoints hold. Given an `EMA`, it sets both
            the model and the average.
        save: A function that writes a folder in place of the file, such as
            `model.save_pretrained`. It is called on rank 0 with a local `Path`, and with an `EMA`
            applied. The folder appears atomically, by default as `best`. FSDP2 is refused.
        after: How many checks to ignore at first.
        trigger: When to check the key's mean since the last check. By default it checks each
            evaluation, or once per epoch at a key of the step.

    Attributes:
        best (float | None): The best value so far.
    """

    modifies_objects = reports_any_key = False

    @explains_arguments
    def __init__(
        self,
        model: ModelLike,
        *,
        minimize: str | None = None,
        maximize: str | None = None,
        filename: str | os.PathLike[str] | None = None,
        keep: int = 1,
        restore: bool = False,
        save: Callable[[Path], object] | None = None,
        after: int = 0,
        trigger: Trigger | None = None,
    ) -> None:
        super().__init__(minimize, maximize, trigger, after)
        fix = "Put several modules in a torch.nn.ModuleDict."
        self._evaluated = EvaluatedModel(model, fix)
        if (count := len(self._evaluated.modules)) != 1:
            raise TypeError(f"KeepBest takes one module as its model, and got {count}. {fix}")
        if not isinstance(filename, str | os.PathLike | None):
            raise TypeError(f'filename= is {describe(filename)}, not a name such as "best.pt".')
        check_flags(restore=restore)
        name = ("best.pt" if save is None else "best") if filename is None else filename
        self._filename = PurePath(os.path.normpath(name)).as_posix()
        self._model, self._restores, self._save = self._evaluated.modules[0], restore, save
        is_safetensors = self._filename.endswith(".safetensors")
        self._format = "save=" if save else "safetensors" if is_safetensors else "torch.save"
        self._keep = whole_number("keep", keep, 1, "It counts the models to keep.", bools=False)
        self._files = BestFiles(self._filename, self._keep, are_folders=save is not None)
        self._root: Path | None = None
        self._check_format()

    @property
    def paths(self) -> list[Path]:
        """The files or folders of the models that are kept, best first."""
        return [self._root / name for name in self.owned_files] if self._root else []

    @property
    def owned_files(self) -> list[str]:  # type: ignore[override]
        return self._files.names(self._kept)

    def attach(self, engine: Engine) -> None:
        for other in engine.extensions if self._restores else ():
            if isinstance(other, KeepBest) and other._restores and other._model is self._model:  # noqa: SLF001
                raise ValueError(
                    "two KeepBest of one model have restore=True, but it can end the run with only "
                    "one set of weights. Leave restore= out of one."
                )
        engine.files.claim(self._filename, self)
        self._root = engine.files.root
        self._evaluated.attach(engine)
        super().attach(engine)
        not_resumed = Events.STARTED(lambda engine, _: not engine.run_record.is_restored)
        engine.add_event_handler(not_resumed, self._take_over_files)
        if self._restores:
            engine.register_events(EndEvents.COMPLETING)
            engine.add_event_handler(EndEvents.COMPLETING, self._load_best)

    def after_resume(self, engine: Engine) -> None:
        self._take_over_files(engine)  # First, since taking a check back renames files.
        super().after_resume(engine)
        for check, path in zip(self._kept, self.paths, strict=True):
            if (then := check["format"]) != self._format:
                warn(
                    f"{self.name}: {path} was written by {then}, before the script had changed to "
                    f"{self._format}. It stays in that format until a better model replaces it."
                )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "displaced": self._displaced}

    def _progress(self) -> dict[str, Any]:
        return {**super()._progress(), "kept": self._kept, "weights": self._weights}

    def _load_progress(self, state: Mapping[str, Any]) -> None:
        super()._load_progress(state)
        only = {"number": 0, "value": self.best, "format": "torch.save"}  # Of an older checkpoint.
        self._kept: list[Check] = list(state.get("kept", [] if self.best is None else [only]))
        self._weights: dict[str, Any] | None = state.get("weights")  # The best, on rank 0.
        self._displaced: dict[int, Contents] = dict(state.get("displaced", {}))

    def _take_back(self, engine: Engine) -> None:
        kept, displaced = self._kept, self._displaced
        super()._take_back(engine)

        def write(check: Check, path: Path) -> None:
            for name, contents in displaced.get(check["number"], {}).items():
                disk.replace(path / name, contents.numpy().tofile)

        if engine.files.is_writer and kept != self._kept:
            self._files.arrange(engine.files, kept, self._kept, write)

    def _take_over_files(self, engine: Engine) -> None:
        self._check_format()  # The script may have sharded the model since.
        if engine.files.is_writer:
            self._files.take_over(engine.files, self._kept)

    def _after_check(self, value: float, improved: bool, engine: Engine | None) -> None:
        if engine is None or not self._sign * value < math.inf:
            return
        counters = {"epoch": int(engine.state.epoch), "iteration": int(engine.state.iteration)}
        check = {"number": self._checks, "value": value, "format": self._format, **counters}
        kept = sorted([*self._kept, check], key=lambda it: self._sign * it["value"])[: self._keep]
        if check not in kept:
            return
        if self._before_end is not None and engine.files.is_writer:
            for old, path in zip(self._kept, self.paths, strict=True):
                if old not in kept:  # A longer run will want it back.
                    self._displaced[old["number"]] = read_contents(path)
        copies = self._restores and improved and engine.ranks.coordinator.rank == 0
        with self._evaluated.applied(), fork_rng():
            state = self._gather(engine, copies) if self._save is None or copies else {}
            if engine.files.is_writer:
                write = functools.partial(self._write, state)
                self._files.arrange(engine.files, self._kept, kept, write)
        self._kept, self._weights = kept, state if copies else self._weights

    def _gather(self, engine: Engine, copies: bool) -> dict[str, Any]:
        """The whole state on the CPU. All ranks call this if it is sharded."""
        reshard([self._model])
        seen: dict[Any, Tensor] = {}  # Tied weights stay one tensor.

        def on_cpu(tensor: Any) -> Any:
            if is_sharded(tensor):
                whole = tensor.full_tensor()
                return whole.cpu() if engine.files.is_writer else None
            if type(tensor) is not Tensor or tensor.layout != torch.strided:
                return tensor.to("cpu", copy=copies)
            key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
            if key not in seen and (copies or engine.files.is_writer):
                seen[key] = tensor.to("cpu", copy=copies)
            return seen.get(key)

        state: dict[str, Any] = map_tensors(bare_state(self._model), on_cpu)
        return state

    def _write(self, state: dict[str, Any], check: Check, path: Path) -> None:
        if self._save is None:
            write = _save_safetensors if self._format == "safetensors" else tensors.save
            disk.replace(path, functools.partial(write, state))
            return
        disk.make_folder(path)
        try:
            self._save(path)
        except Exception as error:
            error.add_note(f"KeepBest's save= was given a folder to write its files in: {path}")
            raise
        if not (written := files_under(path)):
            raise ValueError(
                "save= has written no file. It gets the path of a folder to write in, as in "
                'save=lambda folder: torch.save(model.state_dict(), folder / "weights.pt").'
            )
        for name in written:
            with open(name, "rb+") as file:
                os.fsync(file.fileno())

    def _load_best(self, engine: Engine) -> None:
        coordinator, is_shared = engine.ranks.coordinator, engine.ranks.all_have(self.name)
        weights = self._weights
        if weights is None and self._kept and engine.files.is_writer:
            weights = self._read_best()
        names = None if weights is None else list(weights)
        if is_shared:
            names = coordinator.gather("the best model", names)[0]
        if names is None:
            return
        reshard([self._model])
        if is_shared:  # Ranks need not share a disk.
            state = bare_state(self._model)
            present = dict(state)
            state.clear()  # It keeps the layers' versions.
            for name in names:
                box = [weights and weights[name]]
                torch.distributed.broadcast_object_list(box, 0, coordinator.process_group)
                state[name] = shard_like(box[0], present.get(name))
            weights = state
        for optimizer in self._evaluated.optimizers:
            optimizer.eval()  # For good: in training mode it moves the weights elsewhere.
        ModuleAdapter(self._model, "the model").load_weights(weights or {})
        for average in self._evaluated.averages:
            average.reset()

    def _read_best(self) -> dict[str, Any] | None:
        """The best is from an earlier start, which had no `restore=True`."""
        is_as_named = self._kept[0]["format"] == self._format
        if is_as_named and disk.is_file(path := self.paths[0]):
            if self._format == "torch.save":
                return tensors.load(path, path)  # type: ignore[no-any-return]
            from safetensors.torch import load_file

            return dict(load_file(path))
        warn(
            f"{self.name} cannot restore the best model, which was found before the script had "
            f"restore=True. Load it from {self.paths[0]}."
        )
        return None

    def _check_format(self) -> None:
        if self._save is not None:
            check_functions(save=self._save)
            if (signature := signature_of(self._save)) and not accepts(signature, (None,), {}):
                raise TypeError(
                    f"save= takes {signature}, but is called with the path of a folder alone, as "
                    "in save=model.save_pretrained."
                )
            if sharded_modules([self._model]):
                raise TypeError(
                    "save= is called on rank 0 alone, which has only a shard of a model in FSDP2. "
                    'Leave it out, and write filename="best.safetensors" for the whole weights.'
                )
        elif self._format == "safetensors":
            if find_spec("safetensors") is None:
                raise ModuleNotFoundError(
                    f"writing {self._filename} needs safetensors: pip install safetensors"
                )
            for name, value in self._model.state_dict(keep_vars=True).items():
                if not isinstance(value, Tensor):
                    raise TypeError(
                        f"{name} of the model is {describe(value)}, and safetensors holds only "
                        'tensors. Write filename="best.pt".'
                    )


def _save_safetensors(state: Mapping[str, Tensor], file: BinaryIO) -> None:
    """The format has no tied weights, so each of their names gets a copy."""
    from safetensors.torch import save

    apart, addresses = {}, set()
    for name, tensor in state.items():
        address = tensor.untyped_storage().data_ptr()
        apart[name] = (tensor.clone() if address in addresses else tensor).contiguous()
        addresses.add(address)
    file.write(save(apart, {"format": "pt"}))
