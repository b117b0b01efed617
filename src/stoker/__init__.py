"""Stoker: a training engine for PyTorch. You write the step; it runs the loop.

Each name is imported when it is first used. So reading a log needs no torch, and a failure to
import `stoker.rnn` or `stoker.solvers` affects nothing else.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker import data, distributed, extensions, media, rnn, sinks, solvers
    from stoker.checkpointing.loading import load_checkpoint
    from stoker.engine import Engine, Extension, RemovableEventHandle, State, live
    from stoker.events import EventEnum, Events, Priority
    from stoker.log.reader import read_log
    from stoker.reporting.reports import report
    from stoker.reporting.window import Window
    from stoker.supervised.evaluator import create_supervised_evaluator
    from stoker.supervised.inference import evaluate, predict
    from stoker.supervised.lr_finder import find_lr
    from stoker.supervised.trainer import create_supervised_trainer
    from stoker.supervised.update_trainer import create_trainer

__all__ = [
    "Engine", "EventEnum", "Events", "Extension", "Priority", "RemovableEventHandle", "State",
    "Window", "create_supervised_evaluator", "create_supervised_trainer", "create_trainer", "data",
    "distributed", "evaluate", "extensions", "find_lr", "live", "load_checkpoint", "media",
    "predict", "read_log", "report", "rnn", "sinks", "solvers",
]  # fmt: skip

_DEFINED_IN = {
    "checkpointing.loading": ["load_checkpoint"],
    "engine": ["Engine", "Extension", "RemovableEventHandle", "State", "live"],
    "events": ["EventEnum", "Events", "Priority"],
    "log.reader": ["read_log"],
    "reporting.reports": ["report"],
    "reporting.window": ["Window"],
    "supervised.evaluator": ["create_supervised_evaluator"],
    "supervised.inference": ["evaluate", "predict"],
    "supervised.lr_finder": ["find_lr"],
    "supervised.trainer": ["create_supervised_trainer"],
    "supervised.update_trainer": ["create_trainer"],
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        for module, names in _DEFINED_IN.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"stoker.{module}"), name))
        return import_module(f"stoker.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
